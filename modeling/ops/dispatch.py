"""Selects an operator's backend by device, dtype and shape.

An operator is a package. Each backend is its module `NAME_backend`, which defines the operator's function
and, except for the fallback, `find_unsupported_reason` with the same parameters. `reference` defines the function too.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

FALLBACK_BACKEND = "torch"  # supports every input
# The operators that may use Triton. Process-wide, so that it applies to worker threads and to every copy of a model.
_triton_operator_names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Operator:
    package: str
    function_name: str
    specialized_backends: tuple[str, ...] = ("triton",)  # in order of priority

    @property
    def name(self) -> str:
        """The functions of one package share a name, and are enabled together."""
        return self.package.rpartition(".")[2]

    def __call__(self, *arguments: Any) -> Any:
        return self.get_implementation(self.select_backend(*arguments))(*arguments)

    def select_backend(self, *arguments: Any) -> str:
        for backend in self.specialized_backends:
            is_enabled = backend != "triton" or self.name in _triton_operator_names
            if is_enabled and not self.find_unsupported_reason(backend, *arguments):
                return backend
        return FALLBACK_BACKEND

    def find_unsupported_reason(self, backend: str, *arguments: Any) -> str | None:
        return _import_backend(self.package, backend).find_unsupported_reason(*arguments)

    def get_implementation(self, backend: str) -> Callable[..., Any]:
        return getattr(_import_backend(self.package, backend), self.function_name)


@contextlib.contextmanager
def enable_triton(operator_names: Collection[str]) -> Iterator[None]:
    """Within the context, exactly the named operators use their Triton backend on the inputs that it supports."""
    global _triton_operator_names
    previous_names = _triton_operator_names
    _triton_operator_names = frozenset(operator_names)
    try:
        yield
    finally:
        _triton_operator_names = previous_names


@functools.cache
def _import_backend(package: str, backend: str) -> ModuleType:
    return importlib.import_module(f"{package}.{backend}" + "_backend" * (backend != "reference"))
