"""`make install` selects an interpreter and keeps .venv up to date. Python, pip and uv are stub executables."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY_ROOT

# The stub evaluates `-c` programs in the real interpreter, with sys.version_info replaced.
PYTHON_STUB = """#!/bin/sh
if [ "$1" = -c ]; then
    exec "{executable}" -I -S -c "import sys; sys.version_info = ({version_fields}, 0); $2"
fi
[ "$1 $2" = "-m venv" ] || exit 1
[ "$3" != --clear ] || rm -rf .venv
mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/python3 && cp stubs/pip .venv/bin
touch .venv/pyvenv.cfg
echo "venv {version}" >> commands.log
"""
PIP_STUB = '#!/bin/sh\necho "pip $1" >> commands.log\n'
UV_STUB = """#!/bin/sh
case "$*" in
    "python find --system 3.14") [ -e managed/python ] && echo "$PWD/managed/python" ;;
    "python install 3.14") echo "uv install" >> commands.log; mkdir -p managed; cp downloads/python managed ;;
    *) exit 2 ;;
esac
"""
PIP_COMMANDS = ["pip install", "pip install"]


def write_executable(path, content):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    path.chmod(0o755)


def write_python_stub(path, version):
    fields = {"executable": sys.executable, "version": version, "version_fields": version.replace(".", ", ")}
    write_executable(path, PYTHON_STUB.format(**fields))


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """A copy of the build files. Its bin/ is the whole PATH, so no real interpreter can be found."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY_ROOT / ".ci", ".ci")
    for name in ("Makefile", "setup.py", "constraints.txt"):
        shutil.copy(REPOSITORY_ROOT / name, name)
    Path(".python-version").write_text("3.14\n")
    write_executable("stubs/pip", PIP_STUB)
    Path("bin").mkdir()
    for name in ("make", "sh", "cat", "cp", "mkdir", "rm", "touch", "tr"):
        Path("bin", name).symlink_to(shutil.which(name))


def run_make(*arguments, path_directories=("bin",)):
    """Returns the completed process and the commands that the stubs logged."""
    log_path = Path("commands.log")
    log_path.write_text("")
    environment = {"PATH": os.pathsep.join(str(Path.cwd() / name) for name in path_directories)}
    process = subprocess.run(["make", "install", *arguments], env=environment, capture_output=True, text=True)
    return process, log_path.read_text().splitlines()


def assert_make_runs(expected_commands, *arguments, **options):
    process, commands = run_make(*arguments, **options)
    assert (process.returncode, commands) == (0, expected_commands), process.stderr


def test_pinned_version_is_preferred_to_uv_and_python3():
    write_python_stub("bin/python3.14", "3.14")
    write_python_stub("bin/python3", "3.15")
    write_executable("bin/uv", UV_STUB)
    assert_make_runs(["venv 3.14", *PIP_COMMANDS])
    assert_make_runs([])


@pytest.mark.parametrize(
    ("python_path", "uv_commands"), [("managed/python", []), ("downloads/python", ["uv install"])], ids=["found", "new"]
)
def test_uv_is_preferred_to_a_newer_python3(python_path, uv_commands):
    write_python_stub(python_path, "3.14")
    write_python_stub("bin/python3", "3.15")
    write_executable("bin/uv", UV_STUB)
    assert_make_runs([*uv_commands, "venv 3.14", *PIP_COMMANDS])


@pytest.mark.parametrize("failing_executables", [[], ["python3.14"], ["uv"]], ids=str)
def test_newer_python3_is_the_fallback(failing_executables):
    """A pyenv shim fails if its version is inactive, and uv fails without a network."""
    write_python_stub("bin/python3", "3.15")
    for name in failing_executables:
        write_executable(f"bin/{name}", "#!/bin/sh\nexit 1\n")
    assert_make_runs(["venv 3.15", *PIP_COMMANDS])
    assert_make_runs([])


@pytest.mark.parametrize("python3_version", [None, "3.9", "3.13"])
def test_missing_interpreter_prints_what_to_install(python3_version):
    if python3_version:
        write_python_stub("bin/python3", python3_version)
    process, commands = run_make()
    assert process.returncode != 0 and commands == [] and not Path(".venv").exists()
    assert process.stderr.startswith("winsum needs Python 3.14. Install it, or install uv")


@pytest.mark.parametrize("old_version", ["3.13", "3.15"])
def test_venv_of_another_version_is_rebuilt_and_reinstalled(old_version):
    write_python_stub("bin/python3.14", "3.14")
    write_python_stub("bin/old-python", old_version)
    assert_make_runs([f"venv {old_version}", *PIP_COMMANDS], "PYTHON=old-python")
    Path(".venv/old-package").touch()
    assert_make_runs(["venv 3.14", *PIP_COMMANDS])
    assert not Path(".venv/old-package").exists()


def test_activated_old_venv_does_not_shadow_a_newer_python3():
    write_python_stub("bin/python3", "3.15")
    write_python_stub("bin/old-python", "3.13")
    assert_make_runs(["venv 3.13", *PIP_COMMANDS], "PYTHON=old-python")
    assert_make_runs(["venv 3.15", *PIP_COMMANDS], path_directories=(".venv/bin", "bin"))


def test_venv_without_pip_is_rebuilt():
    """`python -m venv` leaves one behind if ensurepip is missing."""
    write_python_stub("bin/python3.14", "3.14")
    assert_make_runs(["venv 3.14", *PIP_COMMANDS])
    Path(".venv/bin/pip").unlink()
    assert_make_runs(["venv 3.14", *PIP_COMMANDS])


def test_changed_constraints_are_installed_into_the_existing_venv():
    write_python_stub("bin/python3.14", "3.14")
    assert_make_runs(["venv 3.14", *PIP_COMMANDS])
    assert_make_runs(PIP_COMMANDS, "--assume-new=constraints.txt")
