"""ONNX exports, compared with the torch model. Tracing is slow, so a few models cover every window and score."""

import json
import pickle
import re
import shutil
import signal
import subprocess
import sys
import urllib.request

import pytest
import torch

import winsum
from tests.support.factories import create_random_model
from tests.support.markers import requires_onnxruntime
from tests.support.paths import FIXTURE_DIRECTORY, REPOSITORY_ROOT
from tests.support.processes import find_free_port, run_command
from tests.support.training import write_pairs
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.launch import export
from winsum.modeling.export_check import verify_export
from winsum.modeling.serialization.weights import load_bundle, save_bundle
from winsum.modeling.text.token_ids import END_ID

pytestmark = requires_onnxruntime

TEXTS = [text for text, _ in generate_reviews(40, seed=8)] + ["", "ok", "Чай 中文 91644", "the tea was good " * 300]
SEARCH_OVERRIDES = [
    {},
    {"beam_size": 1, "guidance": 0, "no_repeat": 0},
    {"beam_size": 7, "n_best": 3, "length_penalty": 2, "guidance": 2, "no_repeat": 1, "batch_size": 1},
    {"min_length": 20, "max_length": 24, "batch_size": 5},
]
# Blocks every import except the standard library, winsum, and the dependency closure of the requirements in argv[1].
RESTRICT_IMPORTS_SCRIPT = """
import importlib.metadata, re, sys
requirements = [line for line in open(sys.argv.pop(1)) if line[0] != "#"]
allowed = set()
while requirements:
    name = re.match(r"[\\w.-]+", requirements.pop())[0]
    for distribution in importlib.metadata.distributions(name=name):
        requirements += [line for line in distribution.requires or [] if "extra" not in line]
        allowed |= {file.parts[0].split(".")[0] for file in distribution.files}
blocked = set(importlib.metadata.packages_distributions()) - allowed - {"winsum"}
sys.modules.update(dict.fromkeys(blocked - set(sys.modules) - sys.stdlib_module_names))
"""
RESTRICTED_CLI_SCRIPT = RESTRICT_IMPORTS_SCRIPT + "from winsum.launch import cli; cli.main()"


def assert_same_results(model_directory, export_directory, search_overrides):
    reference = winsum.Summarizer.from_pretrained(model_directory, precision="fp32")
    exported = winsum.Summarizer.from_pretrained(export_directory)
    field_names = reference.bundle.fields
    texts = [dict.fromkeys(field_names, text) for text in TEXTS] if field_names else TEXTS
    for overrides in search_overrides:
        for expected, actual in zip(
            reference.generate(texts, **overrides), exported.generate(texts, **overrides), strict=True
        ):
            assert actual.candidates == [(text, pytest.approx(score, abs=1e-3)) for text, score in expected.candidates]
            assert actual[1:] == (expected.cut, pytest.approx(expected.confidence, abs=1e-3), expected.flags)


def find_documented_commands(prefix):
    manual = (REPOSITORY_ROOT / "docs/serving.md").read_text()
    return re.findall(rf"^\$ (?:\S*/)?({prefix}.*)", manual, re.MULTILINE)


@pytest.fixture(scope="module")
def export_dir(model_dir, build_once):
    """The export of `model_dir`, written by the first export command in docs/serving.md. Tests must not modify it."""

    def run_documented_export(directory):
        (directory / "runs/x").mkdir(parents=True)
        (directory / "runs/x/model").symlink_to(model_dir)
        command = find_documented_commands("winsum export")[0].replace("runs/", f"{directory}/runs/")
        export.main(command.split()[2:])

    return build_once("export", run_documented_export) / "runs/x/portable"


def test_export_matches_torch_model(model_dir, export_dir):
    assert_same_results(model_dir, export_dir, [*SEARCH_OVERRIDES, {"length": "long"}])
    assert not any(str(REPOSITORY_ROOT).encode() in path.read_bytes() for path in export_dir.iterdir())
    summarizer = winsum.Summarizer.from_pretrained(export_dir)
    assert pickle.loads(pickle.dumps(summarizer)).summarize(TEXTS) == summarizer.summarize(TEXTS)


@pytest.mark.parametrize(
    "settings",
    [
        {"window": "predicted", "score": "additive", "coverage": 1.0, "encoder_layers": 2, "decoder_layers": 2},
        {"window": "notebook", "score": "additive", "tie_embeddings": False},
        {"window": "global", "score": "dot", "pointer": False, "gist": False, "length_control": False},
    ],
    ids=lambda settings: settings["window"],
)
def test_export_supports_each_architecture(model_dir, tmp_path, settings):
    bundle = load_bundle(model_dir)
    bundle.model = create_random_model(torch.float32, len(bundle.tokenizer), **settings)
    bundle.fields = ["Stars", "Review"]
    save_bundle(bundle, tmp_path / "model")
    export.main([f"--model={tmp_path}/model", f"--output={tmp_path}/portable"])
    assert_same_results(tmp_path / "model", tmp_path / "portable", SEARCH_OVERRIDES[1:2])


def test_format_1_model_exports_and_int8_is_rejected_on_rouge_drop(tmp_path, monkeypatch, capsys):
    model_directory = FIXTURE_DIRECTORY / "model-1-checkpoint-1/model"
    data_path = write_pairs(tmp_path / "data.jsonl", generate_reviews(200))
    monkeypatch.setattr(export, "_MAX_ROUGE1_DROP", -50)
    export.main([f"--model={model_directory}", f"--output={tmp_path}/portable", f"--data={data_path}"])
    stdout = capsys.readouterr().out
    fp32_rouge1, int8_rouge1 = map(float, re.search(r"([\d.]+) in fp32, ([\d.]+) in int8", stdout).groups())
    assert "Exported in fp32" in stdout
    assert int8_rouge1 == pytest.approx(fp32_rouge1, abs=3)
    assert_same_results(model_directory, tmp_path / "portable", SEARCH_OVERRIDES[:2])


def test_verification_rejects_export_of_different_weights(model_dir, export_dir):
    bundle = load_bundle(model_dir)
    bundle.model.generator.vocab_bias.data[END_ID] += 1
    with pytest.raises(winsum.InputError, match=r"matches the torch model on \d+% of \d+ outputs \(minimum 97%\)"):
        verify_export(bundle, winsum.Summarizer.from_pretrained(export_dir), TEXTS)


def test_unsupported_operations_and_corrupt_graph_are_rejected(model_dir, export_dir, tmp_path):
    with pytest.raises(winsum.InputError, match="not an earlier export"):
        export.main([f"--model={model_dir}", f"--output={model_dir}"])
    with pytest.raises(winsum.InputError, match="is an exported model"):
        winsum.train(output_dir=tmp_path / "run", init_from=export_dir)
    with pytest.raises(winsum.InputError, match="runs on a CPU; --device cuda requires"):
        winsum.Summarizer.from_pretrained(export_dir, device="cuda")
    graph_path = shutil.copytree(export_dir, tmp_path / "corrupt") / "advance.onnx"
    graph_path.write_bytes(graph_path.read_bytes()[:-1] + b"x")
    with pytest.raises(winsum.InputError, match=r"advance\.onnx is missing, corrupt.*`winsum export`"):
        winsum.Summarizer.from_pretrained(graph_path.parent)


@pytest.mark.parametrize("config_content", [None, b"", b'{"format_version": 3, "mod', b"{}"])
def test_export_with_corrupt_config_is_replaced(config_content, model_dir, export_dir, tmp_path, monkeypatch):
    def copy_export(_settings, staging_directory):  # tracing is slow
        shutil.copytree(export_dir, staging_directory)
        return "fp32"

    monkeypatch.setattr(export, "_write_export", copy_export)
    corrupt_export = shutil.copytree(export_dir, tmp_path / "export")
    corrupt_model = shutil.copytree(model_dir, tmp_path / "model")
    for directory in (corrupt_export, corrupt_model):
        (directory / "config.json").unlink()
        if config_content is not None:
            (directory / "config.json").write_bytes(config_content)
    export.main([f"--model={model_dir}", f"--output={corrupt_export}"])
    assert (corrupt_export / "config.json").read_bytes() == (export_dir / "config.json").read_bytes()
    with pytest.raises(winsum.InputError, match="not an earlier export; delete it, or choose another name"):
        export.main([f"--model={model_dir}", f"--output={corrupt_model}"])


def test_export_requirements_suffice_and_missing_torch_is_reported(model_dir, export_dir, tmp_path):
    def run_restricted(script, *arguments, expected_status=0):
        command = [sys.executable, "-c", script, str(export_dir / "requirements.txt"), *map(str, arguments)]
        return run_command(command, expected_status, preload=False)

    pairs = generate_reviews(5)
    input_path = write_pairs(tmp_path / "in.jsonl", pairs)
    output_path = tmp_path / "out.csv"
    flags = [f"--model={export_dir}", f"--input={input_path}", f"--output={output_path}", "--scores"]
    run_restricted(RESTRICTED_CLI_SCRIPT, "summarize", *flags)
    assert winsum.Summarizer.from_pretrained(model_dir).summarize(pairs[4][0]) in output_path.read_text()
    for arguments in (["summarize", "--model", model_dir, "tea"], ["train"], ["explain", "--model", export_dir, "tea"]):
        (line,) = run_restricted(RESTRICTED_CLI_SCRIPT, *arguments, expected_status=2).splitlines()
        assert "needs torch, which is not installed" in line
    output = run_restricted(RESTRICT_IMPORTS_SCRIPT + "import winsum; winsum.train", expected_status=1)
    assert "InputError: winsum.train needs" in output.splitlines()[-1]


def test_onnx_runtime_telemetry_is_disabled(export_dir, tmp_path):
    """With telemetry, ONNX Runtime writes a device id and an event queue to the user's cache directory."""
    script = (
        "import os, sys, winsum; winsum.Summarizer.from_pretrained(sys.argv[1]).summarize('tea'); print(*os.environ)"
    )
    command = [sys.executable, "-c", script, str(export_dir)]
    output = run_command(command, preload=False, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert "ORT_DISABLE_TELEMETRY" not in output
    assert not list(tmp_path.iterdir())


def test_documented_commands_start_working_server(model_dir, export_dir, tmp_path):
    port = find_free_port()
    serve_arguments = find_documented_commands("winsum serve")[0].replace("8000", str(port)).split()[1:]
    extra_requirements = find_documented_commands("pip install -r")[0].split()[4:]
    request_body = find_documented_commands("curl")[0].split("'")[1]
    requirements_path = tmp_path / "installed.txt"
    requirements_path.write_text((export_dir / "requirements.txt").read_text() + "\n".join(extra_requirements))
    command = [sys.executable, "-c", RESTRICTED_CLI_SCRIPT, str(requirements_path), *serve_arguments]
    with subprocess.Popen(
        command, cwd=export_dir.parents[2], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            assert "Listening" in server.stdout.readline()
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/summarize", request_body.encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                summaries = json.load(response)["summaries"]
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
    assert summaries == winsum.Summarizer.from_pretrained(model_dir).summarize(json.loads(request_body)["texts"])


@pytest.mark.parametrize("format_line", [str, lambda text: json.dumps({"text": text})], ids=["lines", "jsonl"])
def test_stdin_pipe_is_processed_line_by_line(export_dir, format_line):
    command = ["timeout", "60", sys.executable, "-m", "winsum", "summarize", f"--model={export_dir}"]
    summarizer = winsum.Summarizer.from_pretrained(export_dir)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for text in TEXTS[:3]:
            print(format_line(text), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline()) == {"text": text, "prediction": summarizer.summarize(text)}
        process.stdout.close()  # as `head` does, while stdin remains open
        print(format_line("one more"), file=process.stdin, flush=True)
        assert process.wait() == 0
