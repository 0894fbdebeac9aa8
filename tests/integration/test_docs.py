"""Runs the shell commands and Python examples of the README and the docs, with training reduced to a tiny model."""

import csv
import importlib
import os
import re
import shlex
import sys
import sysconfig
from fractions import Fraction

import pytest

from docs.generate_flags import FLAGS_PAGE, render_flags_page
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import find_free_port, run_command
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.launch.arguments import parse_arguments
from winsum.trainer.settings import GROUPS

TINY_RUN_FLAGS = "--max-steps 4 --hidden-size 8 --embedding-size 8 --threads 1 --wandb-mode disabled"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PACKAGE_NAMES = ["winsum", "launch", "trainer", "data_tools", "modeling"]


def find_python_files(directory_names):
    return [path for name in directory_names for path in REPOSITORY_ROOT.glob(f"{name}/**/*.py")]


def extract_code_blocks(page, language_pattern):
    return re.findall(rf"```(?:{language_pattern})\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def extract_commands(page):
    lines = "".join(extract_code_blocks(page, "sh|bash")).replace("\\\n", "").splitlines()
    return [re.sub(r"\s+#.*", "", line) for line in lines]


def run_documented_command(command):
    """Uses `python -m`, which the fork server supports, unless `command` requires a shell."""
    command = command.replace("accelerate launch", f"accelerate launch --main_process_port {find_free_port()}")
    if re.search(r"[|&;<>$*]", command):
        return run_command(["bash", "-c", command])
    return run_command(
        [sys.executable, "-m", *shlex.split(command.replace("accelerate launch", "accelerate.commands.launch"))]
    )


@pytest.fixture
def working_directory(tmp_path, monkeypatch, model_dir):
    for name, seed in {"reviews.csv": 1, "held_out.csv": 2, "new_reviews.csv": 3}.items():
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "summary"), *generate_reviews(60, seed)])
    (tmp_path / "texts.txt").write_text("It is delicious.\n")
    for name in ("launch", "ds_config.json"):
        (tmp_path / name).symlink_to(REPOSITORY_ROOT / name)
    (tmp_path / "runs/x").mkdir(parents=True)
    (tmp_path / "runs/x/model").symlink_to(model_dir)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(command.startswith("winsum") for command in extract_commands(page))],
    ids=lambda page: page.name,
)
def test_shell_commands_succeed(page, working_directory):
    for command in extract_commands(page):
        if not command.startswith(("winsum", "accelerate launch", "cat ")):
            continue
        command = command.replace("--num_processes 4", "--num_processes 2")
        if "winsum train" in command or "launch/train.py" in command:
            command += " --max-steps 4" if "--init-from" in command else f" {TINY_RUN_FLAGS}"
            assert "Model: " in run_documented_command(command)
        else:
            output = run_documented_command(command)
            output_flag = re.search(r"--output (\S+)", command)
            assert (working_directory / output_flag[1]).stat().st_size if output_flag else output.strip()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_succeed(page, working_directory):
    (working_directory / "runs/reviews").symlink_to(working_directory / "runs/x")
    namespace = {}
    exec("".join(extract_code_blocks(page, "python")), namespace)
    assert isinstance(namespace["summarizer"].summarize("It is delicious."), str)


def test_sbatch_commands_use_existing_scripts_and_flags():
    commands = [command.split() for page in PAGES for command in extract_commands(page) if command.startswith("sbatch")]
    assert len(commands) >= 3
    for arguments in commands:
        script = next(argument for argument in arguments if argument.endswith(".sbatch"))
        assert (REPOSITORY_ROOT / script).is_file()
        assert "data" in parse_arguments("train", "", GROUPS, arguments[arguments.index(script) + 1 :])


def test_flag_reference_is_current():
    assert FLAGS_PAGE.read_text(encoding="utf-8") == render_flags_page(), "run `make docs`"


def test_layout_lists_every_package():
    page = (REPOSITORY_ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    package_directories = {f"{path.parent.relative_to(REPOSITORY_ROOT)}/" for path in find_python_files(PACKAGE_NAMES)}
    assert package_directories == set(re.findall(r"^\| `(\S+/)` \|", page, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_mentioned_source_files_and_benchmarks_exist(page):
    content = page.read_text(encoding="utf-8")
    python_files = find_python_files([*PACKAGE_NAMES, "tests", "benchmarks"])
    benchmark_files = [f"{name.replace('.', '/')}.py" for name in re.findall(r"-m (benchmarks[\w.]+)", content)]
    for name in [*re.findall(r"`([\w/]+\.py)`", content), *benchmark_files]:
        assert any(path.match(name) for path in python_files), name


def test_documented_scale_factors_match_constants():
    page = (REPOSITORY_ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([A-Z_]+)` \| (\S+) \|.*`([\w/]+)\.py` \|$", page, re.MULTILINE)
    assert rows
    for name, value, module_name in rows:
        module = importlib.import_module(f"winsum.modeling.{module_name.removesuffix('/__init__').replace('/', '.')}")
        assert getattr(module, name) == pytest.approx(float(Fraction(value))), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
