"""The real Hub client against `FakeHub`. The client reads HF_ENDPOINT on import, so each test uses a subprocess."""

import json
import re
import shutil
import sys
import threading

import pytest
from huggingface_hub import ModelCard

from tests.support.fake_hub import TOKEN, FakeHub, Repository
from tests.support.paths import FIXTURE_DIRECTORY
from tests.support.processes import run_command
from winsum import InputError, Summarizer

COMMON_FILES = {"config.json", "tokenizer.model", "lexicon.json", "README.md"}
SCRIPT_PRELUDE = """
import os, sys
from pathlib import Path
from winsum import InputError
from winsum.modeling.serialization.hub import push_model
from winsum.modeling.serialization.model_directory import resolve_model_directory

def block_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host, port = (arguments[1] if event == "socket.connect" else arguments)[:2]
        if f"http://{host}:{port}" != os.environ["HF_ENDPOINT"]:
            print("blocked connection to", host, port, flush=True)
            os._exit(1)

def try_push(directory, repo_id, private=True, token=None):
    try:
        print(push_model(Path(directory), repo_id, private, token, "Upload"))
    except InputError as error:
        print("rejected:", error)

sys.addaudithook(block_other_hosts)
"""


@pytest.fixture
def hub():
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_script(hub, tmp_path):
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "home"),
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "60",  # an inherited value above 2**31 ms overflows poll() in the HTTP client
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }
    return lambda script: run_command([sys.executable, "-c", SCRIPT_PRELUDE + script], preload=False, **environment)


def test_push_uploads_only_model_files_and_card_examples_run(hub, run_script, model_dir, tmp_path):
    run_directory = shutil.copytree(model_dir.parent, tmp_path / "run")
    for name in ("reviews.csv", "requirements.txt", "teacher/config.json"):
        (run_directory / "model" / name).parent.mkdir(exist_ok=True)
        (run_directory / "model" / name).write_text("unrelated file")
    output = run_script(rf"""
import re, shlex
from winsum import Summarizer
from winsum.launch import cli
print(Summarizer.from_pretrained({str(run_directory)!r}).push_to_hub("titles"))
card = (resolve_model_directory("someone/titles") / "README.md").read_text()
exec(re.search("```python\n(.*?)```", card, re.S)[1].replace("\nSummarizer", "\n[summary] = Summarizer"))
print(summary)
cli.dispatch_command(shlex.split(re.search("^winsum (summarize .*)", card, re.M)[1]))
Summarizer.from_pretrained("someone/titles").push_to_hub("team/copy", private=False)""")
    expected_summary = Summarizer.from_pretrained(model_dir).summarize("a text")
    assert f"{hub.url}/someone/titles" in output
    assert output.splitlines().count(expected_summary) == 2

    original = hub.repositories["someone/titles"]
    copy = hub.repositories["team/copy"]
    assert original.private and not copy.private
    assert set(original.files) == set(copy.files) == COMMON_FILES | {"model.safetensors"}
    card = ModelCard(original.files["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag) == ("winsum", "summarization")
    assert "winsum" in card.data.tags and card.data.model_name == "someone/titles"
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores["rouge1"] == round(json.loads((run_directory / "report.json").read_text())["model"]["rouge1"], 1)
    assert "pip install ." in card.text
    assert not re.search(f"THIS_FOLDER|{re.escape(str(run_directory))}", card.content)
    assert copy.files["README.md"] == original.files["README.md"].replace(b"someone/titles", b"team/copy")


def test_export_replaces_stale_weights_and_downloads_without_torch(hub, run_script, model_dir, tmp_path):
    export_directory = shutil.copytree(
        model_dir, tmp_path / "export", ignore=shutil.ignore_patterns("*.safetensors", "*.md")
    )
    export_files = {"encoder.onnx", "step.onnx", "vocabulary.npz", "requirements.txt", "Dockerfile"}
    for name in (*export_files, "report.json"):
        (export_directory / name).write_text(name)
    other_files = {"LICENSE", "extras/other.onnx", "other.onnx"}
    existing_files = dict.fromkeys(("model.safetensors", *other_files), b"existing")
    existing_files["config.json"] = (model_dir / "config.json").read_bytes()
    hub.repositories["someone/titles"] = repository = Repository(private=True, files=existing_files)
    output = run_script(f"""
try_push({str(export_directory)!r}, "someone/titles")
directory = resolve_model_directory("someone/titles")
print(sorted(path.name for path in directory.iterdir() if path.is_file()), "torch" in sys.modules)
""")
    assert f"{sorted(COMMON_FILES | export_files | {'other.onnx'})} False" in output
    assert set(repository.files) == COMMON_FILES | export_files | other_files
    card = ModelCard(repository.files["README.md"].decode())  # generated, since export_directory has no README.md
    assert card.data.library_name == "winsum" and 'from_pretrained("someone/titles")' in card.text


def test_push_replaces_only_an_empty_repository_or_a_winsum_model(hub, run_script, model_dir):
    unrelated_files = {
        "bert": {"config.json": b'{"model_type": "bert"}', "model.safetensors": b"weights", "model.onnx": b"graph"},
        "application": {"Dockerfile": b"FROM scratch", "requirements.txt": b"flask"},
        "notes": {"README.md": b"# My notes"},
        "tables": {"data/rows.csv": b"a,b"},
    }
    export_directory = FIXTURE_DIRECTORY / "artifacts-1/export/model"
    replaceable_files = {
        "new": {".gitattributes": b"", "README.md": b"---\nlicense: mit\n---\n"},
        "export": {path.name: path.read_bytes() for path in export_directory.iterdir()} | {"Dockerfile": b"FROM x"},
    }
    files_by_name = unrelated_files | replaceable_files
    for name, files in files_by_name.items():
        hub.repositories[f"someone/{name}"] = Repository(private=True, files=dict(files))
    output = run_script(f"for name in {list(files_by_name)}: try_push({str(model_dir)!r}, name)")
    for name, files in unrelated_files.items():
        assert f"rejected: someone/{name} has files that are not a model" in output
        assert hub.repositories[f"someone/{name}"].files == files
    for name in replaceable_files:
        assert set(hub.repositories[f"someone/{name}"].files) - {".gitattributes"} == COMMON_FILES | {
            "model.safetensors"
        }


def test_push_rejects_public_repository_and_invalid_token(hub, run_script, model_dir):
    hub.repositories["someone/open"] = Repository(private=False)
    output = run_script(f"""
try_push({str(model_dir)!r}, "open")
try_push({str(model_dir)!r}, "someone/new", token="invalid")
""")
    visibility_error, token_error = output.splitlines()
    assert visibility_error.startswith("rejected: someone/open exists and is public")
    assert token_error.startswith("rejected: cannot push to someone/new") and "401" in token_error
    assert hub.repositories == {"someone/open": Repository(private=False)} and not hub.lfs_objects


def test_push_requires_model_directory(model_dir):
    with pytest.raises(InputError, match="from_pretrained"):
        Summarizer(Summarizer.from_pretrained(model_dir).bundle).push_to_hub("someone/titles")
