"""Runs the search steps in torch, eagerly or from CUDA graphs."""

import contextlib
import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.runtime.cuda_graphs import CudaGraphCache
from winsum.modeling.runtime.executor import map_on_workers, run_fork_safe
from winsum.modeling.runtime.transfer import to_device
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.runtime import SearchSteps
from winsum.modeling.search.schema import (
    ENCODE_GRAPH,
    GraphSteps,
    NamedArrays,
    create_graph_schemas,
    run_flattened_step,
)
from winsum.modeling.search.state import map_arrays
from winsum.modeling.search.torch_steps import TorchSteps

# These strings are hashed into the keys of batch jobs, so they must not change.
_STORED_DTYPE_NAMES = {
    torch.float16: "torch.float16",
    torch.bfloat16: "torch.bfloat16",
    torch.float32: "torch.float32",
    torch.float64: "torch.float64",
}


class TorchRuntime:
    """Implements `SearchRuntime`."""

    batch_overhead = 8000

    def __init__(
        self,
        model: Seq2SeqModel,
        tables: ConstraintTables,
        int8: bool = False,
        graph_cache: CudaGraphCache | None = None,
    ) -> None:
        self.model = model
        self.tables = tables
        self.int8 = int8
        self.on_gpu = model.device.type == "cuda"
        self.static_shapes = graph_cache is not None
        self.lock: contextlib.AbstractContextManager = (
            threading.RLock() if self.static_shapes else contextlib.nullcontext()
        )
        self._graph_cache = graph_cache

    def __reduce__(self) -> tuple[Any, ...]:
        """`datasets.map` pickles its function. Packed weights and CUDA graphs are not picklable, so a copy is eager."""
        return _unpickle_runtime, (run_fork_safe(lambda: pickle.dumps(self.model)), self.tables, self.int8)

    @functools.cached_property
    def steps(self) -> SearchSteps:
        """Built on first use, since packing the weights must happen inside `map_tasks`."""
        eager_steps = TorchSteps(self.model, map_arrays(self.to_device, self.tables), self.int8)
        if self._graph_cache is None:
            return eager_steps
        return _wrap_in_cuda_graphs(eager_steps, self.model.settings.decoder_layers, self._graph_cache, self.lock)

    def to_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.model.device)

    def select_rows(self, array: Tensor, rows: Tensor) -> Tensor:
        return array.index_select(0, rows)  # several times faster than array[rows]

    def concatenate_on_host(self, arrays: Sequence[Tensor]) -> np.ndarray:
        return (arrays[0] if len(arrays) == 1 else torch.cat(list(arrays), 1)).cpu().numpy()

    def map_tasks[Output](self, function: Callable[[Any], Output], tasks: Sequence[Any]) -> list[Output]:
        """On a GPU, one thread tokenizes and detokenizes while the other waits for the device."""
        return map_on_workers(torch.inference_mode()(function), tasks, self.model.device)

    def compute_fingerprint(self) -> str:
        header = f"({_STORED_DTYPE_NAMES[self.model.dtype]}, '{self.model.device.type}', {self.int8})"
        digest = xxhash.xxh3_128(header.encode())
        for parameter in self.model.parameters():
            digest.update(parameter.detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()


def _wrap_in_cuda_graphs(
    eager_steps: TorchSteps, decoder_layers: int, graph_cache: CudaGraphCache, lock: contextlib.AbstractContextManager
) -> GraphSteps:
    """Replays the two decoder steps from `graph_cache`. The encoder runs eagerly."""
    schemas = create_graph_schemas(decoder_layers)

    def run_graph(graph_name: str, inputs: NamedArrays) -> NamedArrays:
        run_eagerly = functools.partial(run_flattened_step, eager_steps, schemas[graph_name])
        with lock:  # also for the encoder, which must not run during another thread's graph capture
            if graph_name == ENCODE_GRAPH:
                return run_eagerly(inputs)
            outputs = graph_cache(run_eagerly, inputs, graph_name)
            return {name: tensor.clone() for name, tensor in outputs.items()}  # the next replay overwrites `outputs`

    return GraphSteps(schemas, run_graph)


def _unpickle_runtime(pickled_model: bytes, tables: ConstraintTables, int8: bool) -> TorchRuntime:
    return TorchRuntime(run_fork_safe(lambda: pickle.loads(pickled_model)), tables, int8)
