import importlib.metadata
import re
import shutil
import sys
import zipfile

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_command
from tests.support.training import TINY_SETTINGS, format_flags

SUBPACKAGES = ("launch", "trainer", "data_tools", "modeling")


def test_wheel_contains_only_winsum_and_is_not_shadowed_by_user_modules(tmp_path, monkeypatch):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    working_directory = tmp_path / "home"
    for name in (*SUBPACKAGES, "winsum"):
        shutil.copytree(REPOSITORY_ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    source_files = [str(path.relative_to(source_directory)) for path in source_directory.rglob("*") if path.is_file()]
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    build_command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source_directory]
    run_command(build_command, preload=False)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert wheel_files == {f"winsum/{name.removeprefix('winsum/')}" for name in source_files}
        wheel.extractall(site_directory)

    working_directory.mkdir()
    for name in SUBPACKAGES:
        (working_directory / f"{name}.py").write_text("raise SystemExit('imported a user module')")
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory))
    package_file = run_command([sys.executable, "-c", "import winsum.trainer; print(winsum.trainer.__file__)"])
    assert str(site_directory) in package_file
    flags = format_flags(**TINY_SETTINGS, max_steps=2, output_dir="run")
    run_command([sys.executable, "-m", "winsum.launch.train", "--config", "demo", *flags])
    assert run_command([sys.executable, "-m", "winsum", "summarize", "--model", "run/model", "Lovely tea."]).strip()


def test_commands_import_without_optional_dependencies():
    """A plain `pip install .` lacks the packages of the extras."""
    program = (
        "import sys\n"
        "extras = 'aiohttp uvloop ctranslate2 openai transformers wandb_workspaces onnxruntime onnxscript'\n"
        "sys.modules.update(dict.fromkeys(extras.split()))\n"
        "import winsum.trainer.run, winsum.launch.api, winsum.launch.summarize, winsum.launch.explain\n"
        "print(*{name.partition('.')[0] for name, module in sys.modules.items() if module})"
    )
    imported_names = set(run_command([sys.executable, "-c", program], preload=False).split())
    setup_source = (REPOSITORY_ROOT / "setup.py").read_text()
    required_section = setup_source[setup_source.index("install_requires") : setup_source.index("extras_require")]
    optional_distributions = {
        name.lower() for name in re.findall(r'"([\w-]+)>=', setup_source.replace(required_section, ""))
    }
    distributions_by_module = importlib.metadata.packages_distributions()
    imported_distributions = {
        distribution.lower() for name in imported_names for distribution in distributions_by_module.get(name, ())
    }
    assert "torch" in imported_distributions
    assert not imported_distributions & optional_distributions
