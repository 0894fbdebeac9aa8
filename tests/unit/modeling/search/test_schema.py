"""Existing exports depend on these names."""

import numpy as np
import pytest

from tests.support.factories import create_tokenizer
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.schema import (
    create_graph_schemas,
    flatten_arrays,
    flatten_tables,
    unflatten_arrays,
    unflatten_tables,
)
from winsum.modeling.text.lexicon import Lexicon

DECODER_STATE = "state_0 state_1 state_2 state_3 state_4 state_5"
MEMORY = "states memory_keys pieces pointer_keys"
BEAMS = f"scores codes word history wanted likeliest_ended {DECODER_STATE}"


@pytest.mark.parametrize(
    ("graph_name", "input_names", "output_names"),
    [
        (
            "encode",
            "source lengths asked guidance",
            f"{MEMORY} gate_shifts output_shifts plain_gate_shifts plain_output_shifts {DECODER_STATE}",
        ),
        (
            "advance",
            f"{MEMORY} column lengths gate_shifts output_shifts text_keys text_facts text_buckets text_count "
            f"text_window considered kept may_end is_last no_repeat {BEAMS}",
            f"trace {BEAMS}",
        ),
        (
            "rate",
            f"{MEMORY} column lengths plain_gate_shifts plain_output_shifts codes targets {DECODER_STATE}",
            f"trace {DECODER_STATE}",
        ),
    ],
    ids=["encode", "advance", "rate"],
)
def test_graph_input_and_output_names_are_stable(graph_name, input_names, output_names):
    schema = create_graph_schemas(decoder_layers=1)[graph_name]
    assert list(flatten_arrays(schema.inputs, schema.inputs)) == input_names.split()
    assert list(flatten_arrays(schema.outputs, schema.outputs)) == output_names.split()


def test_absent_arrays_round_trip_as_none():
    layout = create_graph_schemas(decoder_layers=1)["rate"].outputs
    arrays = {"trace": 1, "state_0": 2, "state_4": 3, "state_5": 4}
    outputs = unflatten_arrays(layout, arrays)
    assert outputs.decoder_state == (2, None, None, None, 3, 4)
    assert flatten_arrays(layout, outputs) == arrays


@pytest.mark.parametrize(("words", "lexicon_keys"), [([], ""), (["green", "tea"], "keys facts buckets count window")])
def test_constraint_tables_round_trip_with_stable_keys(words, lexicon_keys):
    tables = ConstraintTables.from_tokenizer(create_tokenizer(["green tea"] * 3), Lexicon(words=words))
    arrays = flatten_tables(tables)
    expected_keys = f"starts space spoken number unspaced ends_sentence titles function_words {lexicon_keys}"
    assert list(arrays) == expected_keys.split()
    np.testing.assert_equal(unflatten_tables(arrays), tables)
