"""Stored names do not depend on attribute names."""

import dataclasses
import json

import pytest

from tests.support.factories import ATTENTION_SCORES, ATTENTION_WINDOWS, create_random_model
from tests.support.paths import FIXTURE_DIRECTORY
from winsum.modeling.search.confidence import Calibration
from winsum.modeling.serialization.parameter_names import from_stored_names, to_stored_names
from winsum.modeling.serialization.schemas import MODEL_FORMAT_VERSION, LexiconSchema, format_hash_input
from winsum.modeling.serialization.weights import load_bundle, save_bundle
from winsum.modeling.settings import SearchSettings
from winsum.modeling.text.lexicon import Lexicon
from winsum.settings import build_settings, get_setting_names


def test_load_and_save_reproduce_identical_files(tmp_path):
    directory = max(FIXTURE_DIRECTORY.glob(f"model-{MODEL_FORMAT_VERSION}-*/model"))
    save_bundle(load_bundle(directory), tmp_path)
    for name in ("config.json", "lexicon.json", "tokenizer.model", "model.safetensors"):
        assert (tmp_path / name).read_bytes() == (directory / name).read_bytes(), name


def test_config_stores_settings_that_are_at_their_defaults(tmp_path):
    save_bundle(load_bundle(FIXTURE_DIRECTORY / "model-1-checkpoint-1" / "model"), tmp_path)
    assert list(json.loads((tmp_path / "config.json").read_text())["search"]) == get_setting_names(SearchSettings)


def test_lexicon_schema_covers_every_field():
    assert LexiconSchema.__struct_fields__ == tuple(field.name for field in dataclasses.fields(Lexicon))


@pytest.mark.parametrize("window", ATTENTION_WINDOWS)
@pytest.mark.parametrize("score", ATTENTION_SCORES)
def test_parameter_names_round_trip(window, score):
    model = create_random_model(window=window, score=score, encoder_layers=2, tie_embeddings=False, coverage=0.5)
    stored_names = list(to_stored_names(model.state_dict()))
    assert {"output.piece_weight", "encoder.back.1.state_weight"} <= set(stored_names)
    assert list(from_stored_names(dict.fromkeys(stored_names))) == list(model.state_dict())


def test_checkpoint_keys_keep_their_prefix():
    stored = {"exp_avg/gist.shifts": 1, "best/length_shifts": 2, "counters/updates": 3, "tokenizer": 4}
    assert from_stored_names(stored) == {
        "exp_avg/document_encoder.conditioning_weight": 1,
        "best/length_conditioning_weight": 2,
        "counters/updates": 3,
        "tokenizer": 4,
    }
    assert to_stored_names(from_stored_names(stored)) == stored


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Calibration(0.05, -0.25), "Calibration(slope=0.05, intercept=-0.25)"),
        (
            Lexicon(["tea", "don't"], ["Kim"]),
            """Lexicon(words=['tea', "don't"], names=['Kim'], keeps_case=True, sentences=False, line_breaks=True, """
            "summary_words=1, fewest_words=0, most_unknown=1.0)",
        ),
        (
            build_settings(SearchSettings, {}),
            "SearchSettings(beam_size=1, length='usual', min_length=1, max_length=32, length_penalty=1.0, "
            "no_repeat=2, guidance=0.0, n_best=1, batch_size=None)",
        ),
    ],
    ids=["calibration", "lexicon", "search"],
)
def test_hash_input_is_stable(value, expected):
    assert format_hash_input(value) == expected
