"""Traces `TorchSteps` into ONNX graphs, so that an export applies the same decoding rules as the torch model."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from onnxscript import opset20 as onnx_op
from onnxscript.function_libs.torch_lib.ops.core import aten_index
from torch import Tensor, nn

from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.search.beam_search import BeamSearch
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.schema import (
    GRAPH_FILENAMES,
    OUTPUT_PREFIX,
    SOURCE_PREFIX_NAMES,
    GraphSchema,
    GraphSteps,
    NamedArrays,
    create_graph_schemas,
    run_flattened_step,
)
from winsum.modeling.search.state import map_arrays
from winsum.modeling.search.torch_runtime import TorchRuntime
from winsum.modeling.search.torch_steps import TorchSteps
from winsum.modeling.settings import SearchSettings
from winsum.modeling.startup.isolated_check import generate_random_rows


class _ExampleCall(NamedTuple):
    inputs: NamedArrays
    output_names: list[str]


class _StepModule(nn.Module):
    """One step as a module with positional tensors, as `torch.onnx.export` requires."""

    def __init__(
        self, model: Seq2SeqModel, tables: ConstraintTables, int8: bool, schema: GraphSchema, input_names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model = model
        self._tables = map_arrays(torch.from_numpy, tables)
        self._int8 = int8
        self._schema = schema
        self._input_names = input_names

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        steps = TorchSteps(self.model, self._tables, self._int8)  # built here, so that it reads the traced parameters
        inputs = dict(zip(self._input_names, tensors, strict=True))
        return tuple(run_flattened_step(steps, self._schema, inputs).values())


@torch.no_grad()
def trace_graphs(
    model: Seq2SeqModel, tables: ConstraintTables, graph_names: Iterable[str], int8: bool = False
) -> dict[str, bytes]:
    """Returns the serialized graphs by filename. Every dimension that is not a model size is dynamic."""
    schemas = create_graph_schemas(model.settings.decoder_layers)
    # These two searches differ in every dynamic dimension except the probe length.
    examples = _record_example_calls(model, tables, source_lengths=[27, 9, 14, 3, 6], beam_size=3, step_count=2)
    other_examples = _record_example_calls(model, tables, source_lengths=[40, 3], beam_size=2, step_count=18)
    files = {}
    for graph_name in graph_names:
        inputs, output_names = examples[graph_name]
        other_inputs = other_examples[graph_name].inputs
        dynamic_shapes = [
            {
                axis: torch.export.Dim.DYNAMIC
                for axis, size in enumerate(tensor.shape)
                if size != other_inputs[name].shape[axis] or name == SOURCE_PREFIX_NAMES.probe_offsets
            }
            for name, tensor in inputs.items()
        ]
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                _StepModule(model, tables, int8, schemas[graph_name], list(inputs)).eval(),
                (list(inputs.values()),),
                dynamic_shapes=(dynamic_shapes,),
                input_names=list(inputs),
                output_names=[OUTPUT_PREFIX + name for name in output_names],
                opset_version=20,
                custom_translation_table={
                    torch.ops.aten.index.Tensor: _translate_index,
                    torch.ops.aten.div.Tensor_mode: _translate_integer_division,
                },
                verbose=False,
            )
        files[GRAPH_FILENAMES[graph_name]] = _optimize_graph(program)
    return files


def _record_example_calls(
    model: Seq2SeqModel, tables: ConstraintTables, source_lengths: list[int], beam_size: int, step_count: int
) -> dict[str, _ExampleCall]:
    """Runs a search on random sources, and returns the last call of each step by graph name."""
    runtime = TorchRuntime(model, tables)
    eager_steps = runtime.steps
    schemas = create_graph_schemas(model.settings.decoder_layers)
    calls = {}

    def record_call(graph_name: str, inputs: NamedArrays) -> NamedArrays:
        outputs = run_flattened_step(eager_steps, schemas[graph_name], inputs)
        input_copies = {name: tensor.clone().contiguous() for name, tensor in inputs.items()}
        calls[graph_name] = _ExampleCall(input_copies, list(outputs))
        return outputs

    runtime.steps = GraphSteps(schemas, record_call)
    sources = generate_random_rows(model, source_lengths, seed=0)
    search = BeamSearch(runtime, sources, SearchSettings(beam_size, min_length=step_count, max_length=step_count))
    search.find_hypotheses()
    search.compute_mean_log_probs([source[:1].tolist() for source in sources])
    return calls


def _translate_index(self: Any, indices: Sequence[Any]) -> Any:
    """Emits `table[rows]` as one Gather node; the exporter's default translation emits several slower nodes."""
    return onnx_op.Gather(self, indices[0], axis=0) if len(indices) == 1 else aten_index(self, indices)


def _translate_integer_division(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """The steps pass `rounding_mode` only for non-negative integers, where ONNX's truncating Div is exact."""
    return onnx_op.Div(self, onnx_op.CastLike(other, self))


def _optimize_graph(program: Any) -> bytes:
    """Serializes `program` after constant folding and CPU-independent node fusion, so that loading can skip both."""
    graph = program.model.graph
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    for element in (graph, *graph, *graph.inputs, *graph.outputs, *graph.initializers.values()):
        element.metadata_props.clear()  # contains stack traces with local file paths
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "step.onnx")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        options.intra_op_num_threads = 1
        options.log_severity_level = 3  # errors only
        onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])
        return path.read_bytes()


@contextlib.contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter's warnings and log records concern its internals, and a user cannot act on them."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
