"""The stored names of an export: ONNX graphs, their inputs and outputs, and vocabulary.npz keys. Imports no torch.

A layout is a value of a type from `state.py` with a name in place of each array. Existing exports depend on every
string in this module, so none may change; the Python identifiers may. CUDA graphs key their inputs by the same names.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.prefix_table import PrefixHashTable
from winsum.modeling.search.runtime import SearchSteps
from winsum.modeling.search.state import (
    BeamState,
    BeamStepInput,
    BeamStepOptions,
    BeamStepOutput,
    ConditioningBias,
    DecoderContext,
    EncodeInput,
    EncodeOutput,
    ScoreInput,
    ScoreOutput,
    SourceMemory,
    map_arrays,
)

type NamedArrays = dict[str, Any]

ENCODE_GRAPH = "encode"
BEAM_STEP_GRAPH = "advance"
SCORE_GRAPH = "rate"
GRAPH_FILENAMES = {ENCODE_GRAPH: "encode.onnx", BEAM_STEP_GRAPH: "advance.onnx", SCORE_GRAPH: "rate.onnx"}
OUTPUT_PREFIX = "made_"  # an ONNX output must not have the name of an input
TABLES_FILENAME = "vocabulary.npz"

_TABLE_KEYS = ConstraintTables(
    starts_word="starts",
    is_space="space",
    is_alphanumeric="spoken",
    is_digit="number",
    is_unspaced="unspaced",
    ends_sentence="ends_sentence",
    honorific_hashes="titles",
    function_word_hashes="function_words",
    lexicon=PrefixHashTable(
        keys="keys", entries="facts", bucket_starts="buckets", bucket_count="count", probe_offsets="window"
    ),
)
SOURCE_PREFIX_NAMES = PrefixHashTable(
    keys="text_keys",
    entries="text_facts",
    bucket_starts="text_buckets",
    bucket_count="text_count",
    probe_offsets="text_window",
)


class GraphSchema(NamedTuple):
    """The layouts of one graph. Output names are given without OUTPUT_PREFIX."""

    inputs: Any
    outputs: Any
    get_step: Callable[[SearchSteps], Callable[[Any], Any]]  # selects the method that the graph implements


def create_graph_schemas(decoder_layers: int) -> dict[str, GraphSchema]:
    """Returns the schema of each graph, by graph name."""
    # The attention context, three copy-state arrays, then each layer's hidden state, then each layer's cell state.
    decoder_state = tuple(f"state_{index}" for index in range(4 + 2 * decoder_layers))
    memory = SourceMemory(states="states", keys="memory_keys", token_ids="pieces", pointer_keys="pointer_keys")
    guided_bias = ConditioningBias(gate="gate_shifts", output="output_shifts")
    unguided_bias = ConditioningBias(gate="plain_gate_shifts", output="plain_output_shifts")
    context = DecoderContext(memory, source_index="column", source_lengths="lengths", bias=guided_bias)
    options = BeamStepOptions(
        candidate_slots="considered",
        beam_slots="kept",
        may_end="may_end",
        is_last_step="is_last",
        no_repeat="no_repeat",
    )
    beams = BeamState(
        scores="scores",
        packed_ids="codes",
        partial_word="word",
        history="history",
        remaining="wanted",
        best_finished_score="likeliest_ended",
        decoder_state=decoder_state,
    )
    return {
        ENCODE_GRAPH: GraphSchema(
            EncodeInput(source_ids="source", source_lengths="lengths", length_condition="asked", guidance="guidance"),
            EncodeOutput(memory, guided_bias, unguided_bias, decoder_state),
            lambda steps: steps.encode_sources,
        ),
        BEAM_STEP_GRAPH: GraphSchema(
            BeamStepInput(context, SOURCE_PREFIX_NAMES, options, beams),
            BeamStepOutput(trace="trace", beams=beams),
            lambda steps: steps.run_beam_step,
        ),
        SCORE_GRAPH: GraphSchema(
            ScoreInput(
                context._replace(bias=unguided_bias),
                packed_ids="codes",
                target_ids="targets",
                decoder_state=decoder_state,
            ),
            ScoreOutput(log_probs="trace", decoder_state=decoder_state),
            lambda steps: steps.score_targets,
        ),
    }


def flatten_arrays(layout: Any, tree: Any) -> NamedArrays:
    """Returns the arrays of `tree` under their names in `layout`. None values are omitted."""
    arrays: NamedArrays = {}
    for name, value in zip(layout, tree, strict=True):
        if isinstance(value, tuple):
            arrays |= flatten_arrays(name, value)
        elif value is not None:
            arrays[name] = value
    return arrays


def unflatten_arrays(layout: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `flatten_arrays`: a name that is not in `arrays` gives None."""
    return map_arrays(arrays.get, layout)


def flatten_tables(tables: ConstraintTables) -> NamedArrays:
    """Returns the contents of TABLES_FILENAME."""
    return flatten_arrays(_TABLE_KEYS, tables)


def unflatten_tables(arrays: Mapping[str, Any]) -> ConstraintTables:
    """The inverse of `flatten_tables`. Only the lexicon is optional; any other missing key raises KeyError."""
    has_lexicon = any(key in arrays for key in _TABLE_KEYS.lexicon or ())
    return map_arrays(arrays.__getitem__, _TABLE_KEYS if has_lexicon else _TABLE_KEYS._replace(lexicon=None))


def run_flattened_step(steps: SearchSteps, schema: GraphSchema, inputs: NamedArrays) -> NamedArrays:
    """Calls a typed step with named arrays, which is the form that the ONNX exporter and CUDA graphs capture."""
    return flatten_arrays(schema.outputs, schema.get_step(steps)(unflatten_arrays(schema.inputs, inputs)))


class GraphSteps:
    """Implements `SearchSteps` with `run_graph(graph_name, inputs)`, which takes and returns named arrays."""

    def __init__(self, schemas: dict[str, GraphSchema], run_graph: Callable[[str, NamedArrays], NamedArrays]) -> None:
        self._schemas = schemas
        self._run_graph = run_graph

    def encode_sources(self, inputs: EncodeInput) -> EncodeOutput:
        return self._run_step(ENCODE_GRAPH, inputs)

    def run_beam_step(self, inputs: BeamStepInput) -> BeamStepOutput:
        return self._run_step(BEAM_STEP_GRAPH, inputs)

    def score_targets(self, inputs: ScoreInput) -> ScoreOutput:
        return self._run_step(SCORE_GRAPH, inputs)

    def _run_step(self, graph_name: str, inputs: Any) -> Any:
        schema = self._schemas[graph_name]
        return unflatten_arrays(schema.outputs, self._run_graph(graph_name, flatten_arrays(schema.inputs, inputs)))
