"""The schemas must reproduce the stored names of the current format's fixture."""

import json
import shutil

import pytest

from tests.support.paths import FIXTURE_DIRECTORY
from winsum.errors import InputError
from winsum.modeling.serialization.weights import read_tensors
from winsum.settings import get_setting_names
from winsum.trainer.checkpoint import schema
from winsum.trainer.checkpoint.store import CheckpointStore, load_checkpoint, write_checkpoint_files
from winsum.trainer.settings import GROUPS

[CHECKPOINT_PATH] = FIXTURE_DIRECTORY.glob(f"model-*-checkpoint-{schema.FORMAT_VERSION}/checkpoints/step-*")


def read_document(checkpoint_path):
    document = json.loads((checkpoint_path / schema.METADATA_FILE).read_text())
    del document[schema.VERSION_KEY], document[schema.CHECKSUM_KEY]
    return document


def test_load_and_save_round_trip_preserves_stored_content(tmp_path):
    CheckpointStore(tmp_path, keep_count=2).save_checkpoint(1, load_checkpoint(CHECKPOINT_PATH))
    [saved_path] = tmp_path.iterdir()
    assert read_document(saved_path) == read_document(CHECKPOINT_PATH)
    assert (saved_path / schema.TENSORS_FILE).read_bytes() == (CHECKPOINT_PATH / schema.TENSORS_FILE).read_bytes()


def test_schema_covers_every_stored_tensor_key():
    tensors = read_tensors(CHECKPOINT_PATH / schema.TENSORS_FILE)
    assert {key.partition("/")[0] for key in tensors} == {*schema.TensorGroup, schema.TOKENIZER_KEY}
    counter_keys = {key for key in tensors if key.startswith(schema.TensorGroup.COUNTERS)}
    assert schema.StepCounters.from_tensors(tensors).to_tensors().keys() == counter_keys


def test_stored_setting_names_are_current_setting_names():
    """The resume check ignores names that a checkpoint lacks, so renaming a setting would disable its check."""
    stored_names = load_checkpoint(CHECKPOINT_PATH).metadata.settings.keys()
    assert {*schema.DURATION_SETTINGS, *schema.IMMUTABLE_SETTINGS} <= stored_names <= set(get_setting_names(*GROUPS))


def test_metadata_with_invalid_type_is_rejected(tmp_path):
    checkpoint_path = shutil.copytree(CHECKPOINT_PATH, tmp_path / "checkpoint")
    document = read_document(checkpoint_path)
    document["progress"]["step"] = "40"
    write_checkpoint_files(checkpoint_path, document, read_tensors(checkpoint_path / schema.TENSORS_FILE))
    with pytest.raises(InputError, match=r"does not match checkpoint format .*progress\.step"):
        load_checkpoint(checkpoint_path)
