"""docs/report-schema.md lists exactly the keys of real reports, with their types."""

import json
import re

import pytest

import winsum
from tests.support.fake_teacher import FakeTeacherServer
from tests.support.paths import REPOSITORY_ROOT
from tests.support.training import TINY_SETTINGS, write_pairs
from winsum.data_tools.corpus.synthetic import generate_reviews

JSON_TYPES = {"integer": {int}, "number": {int, float}, "string": {str}, "boolean": {bool}}
SEPARATOR = "\0"  # between keys, which can contain periods


def read_documented_types():
    """Returns {key path: type name}. A key of the type Scores is expanded to the rows of that table."""
    page = (REPOSITORY_ROOT / "docs/report-schema.md").read_text(encoding="utf-8")
    report_types, score_types = (
        dict(re.findall(r"^\| `(\S+)` \| \[?(\w+)", section, re.MULTILINE)) for section in page.split("\n## Scores\n")
    )
    documented_types = {path: name for path, name in report_types.items() if name != "Scores"}
    for prefix in report_types.keys() - documented_types.keys():
        documented_types |= {f"{prefix}.{path}": name for path, name in score_types.items()}
    return documented_types


def iter_leaves(value, path=""):
    """Yields (key path, value). An empty list or mapping yields the path of its elements, with None."""
    if isinstance(value, dict):
        for key, item in (value or {"*": None}).items():
            yield from iter_leaves(item, f"{path}{SEPARATOR}{key}" if path else key)
    elif isinstance(value, list):
        for item in value or [None]:
            yield from iter_leaves(item, f"{path}[]")
    else:
        yield path, value


def matches_path(documented_path, path):
    pattern = re.escape(documented_path.replace(".", SEPARATOR)).replace(r"\*", f"[^{SEPARATOR}]+")
    return bool(re.fullmatch(pattern, path))


@pytest.fixture(scope="module")
def report_leaves(model_dir, tmp_path_factory):
    """The leaves of the reports of training runs with and without a teacher, and of both forms of `evaluate`."""
    directory = tmp_path_factory.mktemp("reports")
    data = write_pairs(directory / "pairs.jsonl", generate_reviews(250, seed=3))
    with FakeTeacherServer() as server:
        teacher_settings = {"teacher": "big", "teacher_url": server.url, "teacher_rows": 20}
        winsum.train(data, directory / "run", max_steps=2, **TINY_SETTINGS, **teacher_settings)
    winsum.evaluate(data=data, predictions=[data, data], prediction_column="summary", output=directory / "scores.json")
    winsum.evaluate(directory / "run/model", data, output=directory / "model_scores.json")
    paths = [model_dir.parent / "report.json", directory / "run/report.json", *directory.glob("*scores.json")]
    return [leaf for path in paths for leaf in iter_leaves(json.loads(path.read_bytes()))]


def test_every_key_is_documented_with_its_type(report_leaves):
    documented_types = read_documented_types()
    for path, value in report_leaves:
        # A list's path ends with [], which is missing if the list is null or its parent mapping is empty.
        candidate_paths = [path, f"{path}[]"] if value is None else [path]
        type_names = [
            name
            for pattern, name in documented_types.items()
            if any(matches_path(pattern, candidate) for candidate in candidate_paths)
        ]
        assert type_names, f"{path!r} is not documented"
        assert value is None or type_names[0] == "any" or type(value) in JSON_TYPES[type_names[0]], (path, value)


def test_every_documented_key_occurs(report_leaves):
    paths = {path for path, _ in report_leaves}
    # Only "model" has every key of the Scores table.
    partial_prefixes = ("references.", "baselines.", "rival.", "teacher.scores.")
    missing = [pattern for pattern in read_documented_types() if not any(matches_path(pattern, path) for path in paths)]
    assert [pattern for pattern in missing if not pattern.startswith(partial_prefixes)] == []
    assert [pattern for pattern in missing if pattern.endswith(".words")] == []
