import pytest
import torch

from winsum.modeling.ops.int8 import Int8Linear
from winsum.modeling.runtime.precision import supports_int8


@pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="requires a CPU with AVX2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_linear_approximates_fp32_and_is_batch_invariant(dtype):
    torch.manual_seed(0)
    weight = torch.randn(70, 90)
    bias = weight[:, 0] * 9
    inputs = torch.randn(9, 90).mul(2).tanh().to(dtype)
    linear = Int8Linear(weight, bias)
    expected = inputs.float() @ weight.T + bias
    assert (linear(inputs) - expected).norm() < 0.015 * expected.norm()
    ones = torch.ones(3, 90)  # maximizes the intermediate sums, which must not saturate
    torch.testing.assert_close(Int8Linear(ones)(ones), torch.full((3, 3), 90.0))
    assert linear(inputs[2:3]).equal(linear(inputs)[2:3])
