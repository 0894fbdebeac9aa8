"""Operations on a tensor that every decoder step reuses, with that tensor's gradient deferred.

Autograd would accumulate a full-size gradient at each step. Here each step records its input and output gradient, and
one matrix multiplication or scatter at the end of the backward pass computes the total.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from winsum.modeling.runtime.precision import upcast_to_fp32
from winsum.modeling.runtime.shapes import take_first_rows


class SharedTensorOp(Protocol):
    def forward(self, inputs: Tensor) -> Tensor: ...

    def compute_input_grad(self, grad_output: Tensor) -> Tensor | None: ...

    def compute_shared_grad(self, inputs: list[Tensor], grad_outputs: list[Tensor]) -> Tensor:
        """The gradient of the shared tensor, from the inputs and output gradients of all calls."""


class BatchedMatmul:
    """[n, K, in] -> [n, K, out], with the first n of `matrices` [B, in, out]."""

    def __init__(self, matrices: Tensor) -> None:
        self.matrices = matrices

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs, take_first_rows(self.matrices, inputs.shape[0]))

    def compute_input_grad(self, grad_output: Tensor) -> Tensor:
        return torch.bmm(grad_output, self.matrices[: len(grad_output)].mT)

    def compute_shared_grad(self, inputs: list[Tensor], grad_outputs: list[Tensor]) -> Tensor:
        all_inputs, all_grads = (
            torch.cat(steps, 1) if len(set(map(len, steps))) == 1 else pad_sequence(steps).flatten(1, 2)
            for steps in (inputs, grad_outputs)
        )
        if self.matrices.is_contiguous():
            return torch.bmm(all_inputs.mT, all_grads)
        return torch.bmm(all_grads.mT, all_inputs).mT  # matches the memory layout of a transposed view


class RowGather:
    """Indices [n] -> those rows of `table`, in fp32."""

    def __init__(self, table: Tensor) -> None:
        self.table = table

    def forward(self, inputs: Tensor) -> Tensor:
        return upcast_to_fp32(self.table.index_select(0, inputs))

    def compute_input_grad(self, grad_output: Tensor) -> None:
        return None

    def compute_shared_grad(self, inputs: list[Tensor], grad_outputs: list[Tensor]) -> Tensor:
        all_grads = torch.cat(grad_outputs)  # accumulated in fp32
        return all_grads.new_zeros(self.table.shape).index_add_(0, torch.cat(inputs), all_grads).to(self.table.dtype)


class DeferredGradOp:
    """`create_op(shared_tensor).forward`, differentiable with respect to `shared_tensor` and to its input."""

    def __init__(self, create_op: Callable[..., SharedTensorOp], shared_tensor: Tensor, **options: Any) -> None:
        self._op = create_op(shared_tensor.detach(), **options)
        # Autograd nodes refer to `_op` and `_tape`, never to this object: a reference cycle would retain every step.
        self._tape: tuple[list[Tensor], list[Tensor]] = ([], [])
        needs_grad = torch.is_grad_enabled() and shared_tensor.requires_grad
        self._dependency = _AccumulateSharedGrad.apply(shared_tensor, self._op, self._tape) if needs_grad else None

    def __call__(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _RecordCall.apply(inputs, self._dependency, self._op, self._tape)
        return self._op.forward(inputs)


class _AccumulateSharedGrad(torch.autograd.Function):
    """Its empty output is an input of every `_RecordCall`, so its backward runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, shared_tensor: Tensor, op: SharedTensorOp, tape: Any) -> Tensor:
        ctx.op = op
        ctx.tape = tape
        ctx.set_materialize_grads(False)
        return shared_tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor, None, None]:
        inputs, grad_outputs = ctx.tape
        shared_grad = ctx.op.compute_shared_grad(inputs, grad_outputs)
        inputs.clear()
        grad_outputs.clear()
        return shared_grad, None, None


class _RecordCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, dependency: Tensor | None, op: SharedTensorOp, tape: Any) -> Tensor:
        ctx.op = op
        ctx.tape = tape
        ctx.save_for_backward(inputs)
        return op.forward(inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None, None, None]:
        if ctx.needs_input_grad[1]:
            inputs, grad_outputs = ctx.tape
            inputs.append(ctx.saved_tensors[0].detach())
            grad_outputs.append(grad_output)
        return ctx.op.compute_input_grad(grad_output) if ctx.needs_input_grad[0] else None, None, None, None
