"""Runs the search steps in ONNX Runtime. Imports no torch."""

import contextlib
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from winsum.errors import InputError
from winsum.modeling.runtime.cpu import count_usable_cores
from winsum.modeling.runtime.thread_pool import map_in_threads
from winsum.modeling.search.schema import (
    BEAM_STEP_GRAPH,
    ENCODE_GRAPH,
    GRAPH_FILENAMES,
    OUTPUT_PREFIX,
    TABLES_FILENAME,
    GraphSteps,
    NamedArrays,
    create_graph_schemas,
    unflatten_tables,
)
from winsum.modeling.serialization.bundle import ModelBundle, read_bundle
from winsum.modeling.serialization.model_directory import read_verified_file
from winsum.modeling.serialization.schemas import ModelConfig

_MAX_WORKER_COUNT = 8  # with more threads, the Python code under the GIL is the bottleneck


class _LoadedGraph(NamedTuple):
    session: onnxruntime.InferenceSession
    input_names: list[str]  # a subset of the schema's, since the export removes unused inputs
    output_names: list[str]  # without OUTPUT_PREFIX


class OnnxRuntime:
    """Implements `SearchRuntime`. Each graph call is single-threaded, and batches run concurrently."""

    on_gpu = False
    static_shapes = False
    batch_overhead = 1500
    lock: contextlib.AbstractContextManager = contextlib.nullcontext()

    def __init__(self, directory: Path, config: ModelConfig) -> None:
        self._directory = directory
        self._config = config
        self._checksums = config.export_checksums or {}
        # An export has no torch module, so the runtime serves as `ModelBundle.model`, of which `settings` is read.
        self.model = self
        self.settings = config.model_settings
        self.tables = unflatten_tables(np.load(io.BytesIO(self._read_file(TABLES_FILENAME))))
        # SCORE_GRAPH is loaded on first use, since only the confidence needs it.
        self._graphs = {graph_name: self._load_graph(graph_name) for graph_name in (ENCODE_GRAPH, BEAM_STEP_GRAPH)}
        self.steps = GraphSteps(create_graph_schemas(self.settings.decoder_layers), self._run_graph)
        self._worker_count = _get_worker_count()

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxRuntime, (self._directory, self._config)

    def to_device(self, array: np.ndarray) -> np.ndarray:
        return array

    def select_rows(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return array[rows]

    def concatenate_on_host(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, 1)

    def map_tasks[Output](self, function: Callable[[Any], Output], tasks: Sequence[Any]) -> list[Output]:
        return map_in_threads(function, tasks, self._worker_count)

    def compute_fingerprint(self) -> str:
        """This string is hashed into the keys of batch jobs, so its format must not change."""
        return "{" + ", ".join(f"'{filename}': '{checksum}'" for filename, checksum in self._checksums.items()) + "}"

    def _read_file(self, filename: str) -> bytes:
        try:
            return read_verified_file(self._directory / filename, self._checksums.get(filename, ""))
        except InputError as error:
            raise InputError(f"{error}; copy the export again, or replace it with `winsum export`") from None

    def _load_graph(self, graph_name: str) -> _LoadedGraph:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # memory patterns are per input shape, and shapes rarely repeat
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # optimized at export
        serialized_graph = self._read_file(GRAPH_FILENAMES[graph_name])
        session = onnxruntime.InferenceSession(serialized_graph, options, ["CPUExecutionProvider"])
        return _LoadedGraph(
            session,
            input_names=[value.name for value in session.get_inputs()],
            output_names=[value.name.removeprefix(OUTPUT_PREFIX) for value in session.get_outputs()],
        )

    def _run_graph(self, graph_name: str, inputs: NamedArrays) -> NamedArrays:
        if graph_name not in self._graphs:
            self._graphs[graph_name] = self._load_graph(graph_name)
        session, input_names, output_names = self._graphs[graph_name]
        outputs = session.run(None, {name: inputs[name] for name in input_names})
        return dict(zip(output_names, outputs, strict=True))


def _get_worker_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(requested)) if requested.isdecimal() else min(count_usable_cores(), _MAX_WORKER_COUNT)


def load_exported_model(
    directory: Path, config: ModelConfig, device: Any, precision: str, cuda_graphs: bool | None
) -> tuple[ModelBundle[OnnxRuntime], OnnxRuntime]:
    """Loads an export. `device`, `precision` and `cuda_graphs` are only validated: it runs on a CPU, as exported."""
    if str(device or "cpu") != "cpu" or cuda_graphs:
        option = "--cuda-graphs" if cuda_graphs else f"--device {device}"
        raise InputError(f"{directory} is an exported model, which runs on a CPU; {option} requires the trained model")
    if precision != "auto":
        raise InputError(f"--precision cannot be {precision}: {directory} is an exported model with a fixed precision")
    runtime = OnnxRuntime(directory, config)
    return read_bundle(directory, config, runtime), runtime
