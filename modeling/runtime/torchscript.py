"""Lazily compiled TorchScript kernels."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from winsum.modeling.runtime import torch_internals

_COMPILE_LOCK = threading.Lock()  # concurrent micro-batches reach their first kernel call at the same time


class ScriptKernel:
    """A function that TorchScript compiles from its source on first use. On a GPU its pointwise operators are fused."""

    call_count = 0  # of all kernels

    def __init__(self, function: Callable[..., Any]) -> None:
        self.eager_function = function
        self._script_function: Any = None

    @property
    def script_function(self) -> Any:
        with _COMPILE_LOCK:
            if self._script_function is None:
                source = "".join(map(inspect.getsource, _list_callees(self.eager_function)))
                self._script_function = torch.jit.CompilationUnit(source).find_function(self.eager_function.__name__)
        return self._script_function

    def __call__(self, first_argument: Tensor, *other_arguments: Any) -> Any:
        arguments = first_argument, *other_arguments
        if torch.compiler.is_exporting():
            return self.eager_function(*arguments)
        ScriptKernel.call_count += 1
        # The CPU build has no fuser, and the JIT optimizer changes rounding after its profiling calls,
        # so a resumed run would diverge from an uninterrupted one.
        return torch_internals.call_script_function(self.script_function, arguments, optimize=first_argument.is_cuda)


def _list_callees(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """`function` and the Python functions that it calls, each once, callees first."""
    direct_callees = filter(inspect.isfunction, inspect.getclosurevars(function).globals.values())
    callees = [callee for direct_callee in direct_callees for callee in _list_callees(direct_callee)]
    return list(dict.fromkeys([*callees, function]))
