"""Every backend's outputs and gradients against the float64 reference. Without a GPU, Triton's interpreter runs."""

import pytest
import torch

from tests.support.factories import create_random_model, create_random_rows
from tests.support.operator_cases import CASES, compute_relative_errors, is_supported
from winsum.modeling.batch import Batch, pad_source_tensors
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.ops.dispatch import enable_triton

TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5}
CPU_AND_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TRITON_CASES = [
    name
    for name in CASES
    if not any(setting in name for setting in ("notebook", "global", "additive", "dot", "layers", "decoder-no-pointer"))
]


@pytest.mark.parametrize(
    ("backend", "dtype", "device", "case_name"),
    [
        *(("torch", dtype, "cpu", name) for dtype in TOLERANCES for name in CASES),
        *(("triton", torch.float32, "cpu", name) for name in TRITON_CASES),
        *(pytest.param("triton", torch.float32, "cuda", name, marks=pytest.mark.gpu) for name in TRITON_CASES),
    ],
    ids=str,
)
def test_backend_matches_reference(backend, dtype, device, case_name):
    errors = compute_relative_errors(case_name, backend, dtype, device)
    assert (errors < TOLERANCES[dtype]).all(), errors


def test_triton_rejects_exactly_the_untested_cases():
    assert [name for name in CASES if is_supported(name, "triton")] == TRITON_CASES


@pytest.mark.parametrize("case_name", TRITON_CASES)
@pytest.mark.parametrize(
    ("dtype", "device"),
    [
        (torch.float16, "cpu"),  # the interpreter does not round bf16 correctly
        pytest.param(torch.float16, "cuda", marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, "cuda", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_triton_half_precision_error_is_at_most_twice_that_of_torch(case_name, dtype, device):
    triton_errors, torch_errors = (
        compute_relative_errors(case_name, backend, dtype, device) for backend in ("triton", "torch")
    )
    assert (triton_errors <= 2 * torch_errors.clamp(min=torch.finfo(dtype).eps)).all(), (triton_errors, torch_errors)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("settings", [{"coverage": 1.0}, {"window": "predicted"}], ids=str)
@torch.no_grad()
def test_triton_step_and_alignments_match_torch(settings, device):
    model = create_random_model(torch.float32, hidden_size=7, **settings).to(device).eval()
    sources = create_random_rows([23, 1, 9])
    batch = Batch.from_rows(sources, [sources[0][2:7], sources[1], sources[2][:2]]).to(model.device)
    beam_count = 2
    results = []
    for operator_names in ((), ["decoder"]):
        with enable_triton(operator_names):
            outputs = [model.teacher_force(batch, return_alignments=True).alignments]
            decoder = StepDecoder(model)
            encoder_output = model.encode(*(tensor.to(device) for tensor in pad_source_tensors(sources)))
            attention = decoder.bind_attention(encoder_output, beam_count)
            state = decoder.create_initial_state(encoder_output.repeat_rows(beam_count))
            for position, row_count in enumerate((6, 6, 4)):
                packed_ids = torch.tensor(
                    [source[(position + beam) % len(source)] for source in sources for beam in (0, 3)]
                )
                state, probabilities, form_logits = decoder(
                    attention, state.take_first_rows(row_count), packed_ids[:row_count].to(device)
                )
                outputs += [probabilities, form_logits, state.cells]
        results.append(outputs)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
