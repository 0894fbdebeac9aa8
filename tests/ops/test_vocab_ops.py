import torch
from hypothesis import given
from hypothesis import strategies as st

from winsum.modeling.ops.vocab_ops import scatter_add_columns_, topk_indices


@given(st.integers(1, 3000), st.integers(1, 6), st.integers(0, 100))
def test_topk_indices_matches_torch_topk(width, k, seed):
    values = torch.randperm(3 * width, generator=torch.Generator().manual_seed(seed)).view(3, width).float()
    assert topk_indices(values, k).equal(values.topk(min(k, width)).indices)
    tied_values = (values / values.sum()).bfloat16()
    indices = topk_indices(tied_values, k)
    assert tied_values.gather(1, indices).equal(tied_values.topk(min(k, width)).values)
    assert all(len(set(row)) == len(row) for row in indices.tolist())


@given(st.integers(1, 50), st.integers(1, 600), st.integers(0, 100))
def test_bf16_scatter_add_accumulates_in_fp32(width, update_count, seed):
    torch.manual_seed(seed)
    table = torch.rand(3, width).bfloat16()
    columns = torch.randint(width, (3, update_count))
    values = torch.rand(3, update_count) / 999
    expected = table.float().scatter_add(1, columns, values).bfloat16()
    assert scatter_add_columns_(table, columns, values).equal(expected)
