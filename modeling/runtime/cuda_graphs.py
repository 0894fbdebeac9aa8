"""CUDA graphs: a function's kernel launches are captured once for each set of input shapes, then replayed."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from winsum.modeling.runtime import torch_internals
from winsum.modeling.runtime.torchscript import ScriptKernel

TensorDict = dict[str, Tensor]
Replay = Callable[[], TensorDict]
MAX_GRAPH_COUNT = 256
_MIN_GRAPH_COUNT = 8  # one beam search batch needs several graphs
_MAX_INPUT_BYTES = 4 << 30
_TORCHSCRIPT_WARMUP_CALL_COUNT = 3  # TorchScript profiles and compiles in its first calls, which must not be captured


class GraphRecorder(Protocol):
    def __call__(self, function: Callable[[TensorDict], TensorDict], static_inputs: TensorDict) -> Replay:
        """Returns a function that repeats `function(static_inputs)` on the current contents of `static_inputs`."""


class CudaGraphRecorder:
    """All of its graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, function: Callable[[TensorDict], TensorDict], static_inputs: TensorDict) -> Replay:
        graph = torch.cuda.CUDAGraph()
        device = self._stream.device
        with torch.cuda.device(device), torch.random.fork_rng([device]):  # capture must not advance dropout's RNG
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                script_call_count = ScriptKernel.call_count
                function(static_inputs)  # compiles Triton kernels and allocates the libraries' workspaces
                for _ in range(_TORCHSCRIPT_WARMUP_CALL_COUNT * (ScriptKernel.call_count > script_call_count)):
                    function(static_inputs)
                # A capture cannot reuse or release the blocks that the warm-up left cached. `torch.cuda.graph` always
                # releases them, which is slow; here that happens only if they exceed the free memory.
                if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0]:
                    torch.cuda.empty_cache()
                torch_internals.clear_cublas_workspaces()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                outputs = function(static_inputs)
                graph.capture_end()
                torch_internals.clear_cublas_workspaces()
            torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> TensorDict:
            with torch.cuda.device(device):
                graph.replay()
            return outputs

        return replay


RECORDERS: dict[str, Callable[[torch.device], GraphRecorder]] = {"cuda": CudaGraphRecorder}  # by device type


@dataclass
class _StaticInput:
    tensor: Tensor
    get_last_source: Callable[[], Tensor | None]  # weak reference to the input that was last copied into `tensor`


class CudaGraphCache:
    """An LRU cache of graphs.

    Outputs are valid until the next call. An input tensor that is passed again is not copied again, so it must not
    have been modified in place.
    """

    def __init__(self, recorder: GraphRecorder) -> None:
        self.recorder = recorder
        self._graphs: dict[Hashable, tuple[Replay, dict[str, _StaticInput]]] = {}
        # Graphs share static inputs of equal name and shape, such as the encoder output in a beam search.
        self._static_inputs = weakref.WeakValueDictionary[Hashable, _StaticInput]()

    def __call__(
        self, function: Callable[[TensorDict], TensorDict], inputs: TensorDict, variant: Hashable = None
    ) -> TensorDict:
        """`function(inputs)`. `variant` must cover everything besides the input shapes that changes the launches."""
        key = variant, frozenset((name, tensor.shape) for name, tensor in inputs.items())
        self._graphs[key] = self._graphs.pop(key) if key in self._graphs else self._capture_graph(function, inputs)
        replay, static_inputs = self._graphs[key]
        changed = [name for name, tensor in inputs.items() if static_inputs[name].get_last_source() is not tensor]
        if changed:
            torch_internals.foreach_copy_(
                [static_inputs[name].tensor for name in changed], [inputs[name] for name in changed]
            )
        for name in changed:
            static_inputs[name].get_last_source = weakref.ref(inputs[name])
        return replay()

    def _capture_graph(
        self, function: Callable[[TensorDict], TensorDict], inputs: TensorDict
    ) -> tuple[Replay, dict[str, _StaticInput]]:
        static_inputs = {}
        for name, tensor in inputs.items():
            key = name, tensor.shape
            static_input = self._static_inputs.get(key) or _StaticInput(torch.empty_like(tensor), weakref.ref(tensor))
            static_input.tensor.copy_(tensor)
            static_input.get_last_source = weakref.ref(tensor)
            static_inputs[name] = self._static_inputs[key] = static_input
        while len(self._graphs) >= MAX_GRAPH_COUNT or (
            len(self._graphs) > _MIN_GRAPH_COUNT and self._count_input_bytes() > _MAX_INPUT_BYTES
        ):
            del self._graphs[next(iter(self._graphs))]  # least recently used
        tensors = {name: static_input.tensor for name, static_input in static_inputs.items()}
        return self.recorder(function, tensors), static_inputs

    def _count_input_bytes(self) -> int:
        return sum(static_input.tensor.nbytes for static_input in self._static_inputs.values())
