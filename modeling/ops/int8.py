"""int8 quantization of the decoder's large linear layers. x86 CPUs multiply int8 twice as fast as any float format."""

import torch
from torch import Tensor

from winsum.modeling.runtime import torch_internals


def is_int8_faster(weight: Tensor) -> bool:
    """With a small, narrow `weight`, quantizing the inputs and dequantizing the outputs cancels most of the gain."""
    return torch.compiler.is_exporting() or weight.numel() >= 1 << 21 or min(weight.shape) > 512


class Int8Linear:
    """`inputs @ weight.T + bias` for inputs within [-1, 1]. The input scale is fixed, so rows are independent."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.bias = bias
        self._is_exporting = torch.compiler.is_exporting()
        # Without VNNI, which an export cannot assume, pairs of products accumulate in 16 bits: use 7-bit weights.
        max_quantized = 127 if torch_internals.cpu_supports_vnni() and not self._is_exporting else 63
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / max_quantized
        quantized = (weight / self.scales[:, None]).round().to(torch.int8)
        self.packed_weight = quantized.T if self._is_exporting else torch_internals.pack_int8_weight(quantized)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._is_exporting:
            return self._emit_onnx_nodes(inputs)
        quantized = inputs.to(torch.float32, copy=True).mul_(127).add_(128.5).clamp_(0, 255)
        quantized = quantized.to(torch.int32).to(torch.uint8)  # the direct float-to-uint8 cast is not vectorized
        return torch_internals.run_int8_linear(quantized, self.packed_weight, self.scales, self.bias, inputs.dtype)

    def _emit_onnx_nodes(self, inputs: Tensor) -> Tensor:
        scale = torch.tensor(1 / 127)
        zero_point = torch.tensor(128, dtype=torch.uint8)
        quantized = torch.onnx.ops.symbolic(
            "QuantizeLinear", [inputs, scale, zero_point], dtype=torch.uint8, shape=inputs.shape
        )
        return torch.onnx.ops.symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            [quantized, self.packed_weight, scale, self.scales, zero_point, None, self.bias],
            dtype=inputs.dtype,
            shape=(inputs.shape[0], len(self.scales)),
            version=1,
        )
