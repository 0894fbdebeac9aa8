"""Training continues from earlier releases' files. Never modify a fixture directory; add one for each new version."""

import json
import shutil

import pytest

import winsum
from tests.support.paths import FIXTURE_DIRECTORY
from tests.support.training import read_metric, write_pairs
from winsum.modeling.serialization.parameter_names import to_stored_names
from winsum.modeling.serialization.schemas import MODEL_FORMAT_VERSION
from winsum.modeling.serialization.weights import load_bundle, read_tensors
from winsum.trainer.checkpoint.schema import FORMAT_VERSION, METADATA_FILE, TENSORS_FILE
from winsum.trainer.checkpoint.store import load_checkpoint, write_checkpoint_files

VERSION_DIRECTORIES = sorted(FIXTURE_DIRECTORY.glob("model-*"))
FORMAT_1_DIRECTORY = VERSION_DIRECTORIES[0]


def test_current_format_versions_have_fixture():
    assert (FIXTURE_DIRECTORY / f"model-{MODEL_FORMAT_VERSION}-checkpoint-{FORMAT_VERSION}").is_dir()


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_checkpoint_migration_preserves_tensors_and_loss_curve(directory, tmp_path):
    expected = json.loads((directory / "expected.json").read_text())
    (checkpoint_path,) = (directory / "checkpoints").iterdir()
    tensors = to_stored_names(load_checkpoint(checkpoint_path).tensors)
    assert all(tensors[name].equal(tensor) for name, tensor in read_tensors(checkpoint_path / TENSORS_FILE).items())
    shutil.copytree(directory / "checkpoints", tmp_path / "checkpoints")
    winsum.train(directory / "synthetic_reviews.jsonl", tmp_path, **expected["settings"])
    losses = list(read_metric(tmp_path).values())
    assert len(losses) == 4
    # The parameters added to a format 1 model are trained too, so its loss diverges after the first update.
    step_count = 1 if directory == FORMAT_1_DIRECTORY else len(losses)
    assert losses[:step_count] == pytest.approx(expected["later_losses"][:step_count], abs=1e-3)


def test_format_1_run_resumes_in_sequence_stage_with_stored_defaults(tmp_path):
    (checkpoint_path,) = (FORMAT_1_DIRECTORY / "checkpoints").iterdir()
    document = json.loads((checkpoint_path / METADATA_FILE).read_text())
    del document["format_version"], document["sha256"]
    document["planned_steps"] = [0, 33, 11]
    document["settings"] |= {"max_steps": None, "dropout": 0.4}
    modified_path = tmp_path / "checkpoints" / checkpoint_path.name
    modified_path.mkdir(parents=True)
    write_checkpoint_files(modified_path, document, read_tensors(checkpoint_path / TENSORS_FILE), format_version=1)
    settings = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())["settings"]
    del settings["max_steps"], settings["dropout"]
    winsum.train(FORMAT_1_DIRECTORY / "synthetic_reviews.jsonl", tmp_path, **settings)
    assert list(read_metric(tmp_path)) == [41, 42, 43, 44]
    assert load_bundle(tmp_path).model.settings.dropout == 0.4


def test_format_1_model_fine_tunes_on_new_script(tmp_path):
    pairs = [(f"Очень хороший чай, заказ {number}", "Хороший чай") for number in range(40)]
    winsum.train(
        write_pairs(tmp_path / "a.jsonl", pairs),
        tmp_path / "run",
        init_from=FORMAT_1_DIRECTORY / "model",
        max_steps=2,
        wandb_mode="disabled",
    )
    assert len(load_bundle(tmp_path / "run").tokenizer.encode(["Хороший чай"]).packed_ids) == 2
