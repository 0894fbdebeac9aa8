import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import (
    ATTENTION_SCORES,
    ATTENTION_WINDOWS,
    VOCAB_SIZE,
    create_random_model,
    create_random_rows,
    get_trainable_parameters,
)
from tests.support.reference_model import compute_objective, iterate_steps
from winsum.data_tools.batching.counter_rng import CounterRng
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.ops.dropout import apply_dropout
from winsum.modeling.text.token_ids import FORM_COUNT, START_ID, UNFINISHED_PACKED_ID

SOURCES = create_random_rows([30, 1, 4, 17, 12, 9, 25])
TARGETS = create_random_rows([2, 5, 1, 7, 3, 3, 1], seed=1)
LENGTH_CONDITION = np.array([[0, 0], [1, -0.5], [1, 0.25], [0, 0], [1, 1], [1, 0], [0, 0]])
VARIANTS = [
    *({"window": window, "score": score} for window in ATTENTION_WINDOWS for score in ATTENTION_SCORES),
    *({"window": window, "pointer": False, "score": "dot"} for window in ATTENTION_WINDOWS[1:]),
    {"encoder_layers": 2, "decoder_layers": 3, "tie_embeddings": False},
    {"coverage": 0.7, "half_width": 2},
    {"gist": False},
    {"gist": False, "length_control": False},
]


def format_variant(variant):
    return "-".join(map(str, variant.values()))


def compute_gradients(objective, model):
    return torch.autograd.grad(objective, get_trainable_parameters(model))


def compute_batch_objective(model, sources, targets, label_smoothing=0.0, **batch_options):
    return TrainingLoss(label_smoothing)(model, Batch.from_rows(sources, targets, **batch_options))[0]


def compute_reference_objective(model, label_smoothing):
    return sum(
        compute_objective(model, source, target, label_smoothing, length_condition)
        for source, target, length_condition in zip(SOURCES, TARGETS, LENGTH_CONDITION, strict=True)
    )


@pytest.mark.parametrize("variant", VARIANTS, ids=format_variant)
def test_loss_and_gradients_match_reference(variant):
    reference_model = create_random_model(**variant)
    expected = compute_reference_objective(reference_model, 0.1)
    expected_gradients = compute_gradients(expected, reference_model)
    for dtype, tolerance in [(torch.float64, 1e-9), (torch.float32, 2e-4)]:
        model = create_random_model(dtype, **variant)
        actual = compute_batch_objective(model, SOURCES, TARGETS, 0.1, length_condition=LENGTH_CONDITION)
        assert actual.item() == pytest.approx(expected.item(), rel=tolerance)
        for gradient, expected_gradient in zip(compute_gradients(actual, model), expected_gradients, strict=True):
            torch.testing.assert_close(gradient.double(), expected_gradient, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("variant", [{}, {"tie_embeddings": False}], ids=format_variant)
def test_sampled_softmax_over_full_vocabulary_equals_full_softmax(variant):
    model = create_random_model(**variant)
    vocab_sample = CounterRng(0, 0, np.arange(1)).sample_vocab(np.arange(VOCAB_SIZE)[::-1], VOCAB_SIZE)
    full = compute_batch_objective(model, SOURCES, TARGETS, 0.1)
    sampled = compute_batch_objective(model, SOURCES, TARGETS, 0.1, vocab_sample=vocab_sample)
    torch.testing.assert_close([sampled, *compute_gradients(sampled, model)], [full, *compute_gradients(full, model)])


@torch.no_grad()
def test_sampled_softmax_loss_averages_to_full_loss():
    model = create_random_model()
    losses = []
    for step in range(60):
        vocab_sample = CounterRng(0, step, np.arange(1)).sample_vocab(np.arange(VOCAB_SIZE), VOCAB_SIZE // 2)
        losses.append(compute_batch_objective(model, SOURCES, TARGETS, 0.1, vocab_sample=vocab_sample).item())
    assert len(set(losses)) == len(losses)
    assert np.mean(losses) == pytest.approx(compute_batch_objective(model, SOURCES, TARGETS, 0.1).item(), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_matches_reference(dtype):
    reference_model = create_random_model(window="global")
    expected = compute_reference_objective(reference_model, 0)
    model = create_random_model(dtype, window="global")
    actual = compute_batch_objective(model, SOURCES, TARGETS, length_condition=LENGTH_CONDITION)
    assert actual.item() == pytest.approx(expected.item(), rel=0.01)
    expected_gradients = compute_gradients(expected, reference_model)
    for gradient, expected_gradient in zip(compute_gradients(actual, model), expected_gradients, strict=True):
        assert gradient.dtype == torch.float32
        assert (gradient - expected_gradient).norm() < 0.06 * expected_gradient.norm()


@pytest.mark.parametrize("window", ATTENTION_WINDOWS)
def test_padding_does_not_change_a_rows_loss(window):
    model = create_random_model(window=window)
    sources = create_random_rows([1, 400, 3])
    targets = create_random_rows([4, 2, 9], seed=1)
    for row in range(3):
        batched = compute_batch_objective(model, sources, targets, weights=np.eye(3)[row])
        unbatched = compute_batch_objective(model, [sources[row]], [targets[row]])
        assert batched.item() == pytest.approx(unbatched.item(), rel=1e-12)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), min_size=1, max_size=12),
    st.sampled_from(ATTENTION_WINDOWS),
)
def test_batch_loss_is_sum_of_row_losses_in_both_layouts(lengths, window):
    model = create_random_model(window=window)
    sources, targets = map(create_random_rows, zip(*lengths, strict=True))
    expected = sum(
        compute_batch_objective(model, [source], [target]).item()
        for source, target in zip(sources, targets, strict=True)
    )
    for static_shapes in (False, True):
        actual = compute_batch_objective(model, sources, targets, static_shapes=static_shapes)
        assert actual.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("window", ATTENTION_WINDOWS)
def test_multiple_weighted_targets_per_source(window):
    model = create_random_model(window=window, gist=False)
    weights = np.array([0.5, -1, 2, 1, 0.25, -3])
    objective, nll = TrainingLoss()(model, Batch.from_rows(SOURCES[:2], TARGETS[:6], weights))
    row_losses = [compute_objective(model, SOURCES[row // 3], TARGETS[row]) for row in range(6)]
    expected = sum(weight * loss for weight, loss in zip(weights.tolist(), row_losses, strict=True))
    assert nll.item() == pytest.approx((row_losses[0] + row_losses[3]).item())
    torch.testing.assert_close(compute_gradients(objective, model), compute_gradients(expected, model))


def test_coverage_loss_ignores_sign_of_sample_weight():
    model = create_random_model(coverage=1.0, gist=False)
    total = sum(compute_batch_objective(model, SOURCES[:1], TARGETS[3:4], weights=np.array([sign])) for sign in (1, -1))
    coverage_loss = sum(step.coverage_loss for step in iterate_steps(model, SOURCES[0], TARGETS[3]))
    assert coverage_loss > 0
    assert total.item() == pytest.approx(2 * coverage_loss.item())


def test_copy_cues_of_long_span_match_reference():
    model = create_random_model()
    source = SOURCES[0]
    expected = compute_objective(model, source, source[3:12])
    assert compute_batch_objective(model, [source], [source[3:12]]).item() == pytest.approx(expected.item())


def test_truncated_target_has_no_end_token():
    model = create_random_model()
    steps = list(iterate_steps(model, SOURCES[0], TARGETS[3]))[:-1]
    expected = -sum(step.token_log_prob + step.form_log_prob for step in steps)
    batch = Batch.from_rows([SOURCES[0]], [np.append(TARGETS[3], UNFINISHED_PACKED_ID)])
    assert TrainingLoss()(model, batch)[1].item() == pytest.approx(expected.item())


def test_predicted_center_is_exact_beyond_position_256_in_bf16():
    model = create_random_model(torch.bfloat16, window="predicted")
    model.decoder.attention.position_vector.data.zero_()  # sigmoid(0) = 1/2
    batch = Batch.from_rows(create_random_rows([603]), TARGETS[:1])
    alignment = model.teacher_force(batch, return_alignments=True).alignments[0]
    assert alignment.center.item() == 301.5
    assert alignment.positions[0].tolist() == list(range(296, 307))


def test_guided_center_is_exact_beyond_position_256_in_bf16():
    batch = Batch.from_rows(create_random_rows([2000] * 4), TARGETS[:4])
    alignments = create_random_model(torch.bfloat16).teacher_force(batch, return_alignments=True).alignments
    positions = torch.arange(alignments[0].pointer_logits.shape[2])
    for alignment in alignments:
        logits = alignment.pointer_logits[:, 0].double()
        in_window = (positions - logits.argmax(1, keepdim=True)).abs() <= 5
        expected = logits.masked_fill(~in_window, -torch.inf).softmax(1) @ positions.double()
        torch.testing.assert_close(alignment.center.double(), expected, atol=2e-3, rtol=0)
    assert max(alignment.center.max() for alignment in alignments) > 512


@pytest.mark.parametrize("gate_logit", [-1e4, 1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saturated_copy_gate_gives_finite_loss_and_gradients(gate_logit, dtype):
    model = create_random_model(dtype)
    model.generator.bias.data[-1] = gate_logit
    objective = compute_batch_objective(model, SOURCES, TARGETS)
    assert objective.isfinite()
    assert all(gradient.isfinite().all() for gradient in compute_gradients(objective, model))


@torch.no_grad()
def test_full_scheduled_sampling_equals_teacher_forcing_on_greedy_output():
    model = create_random_model()
    greedy_ids = []

    def score_next(packed_id):
        return list(iterate_steps(model, SOURCES[0], [*greedy_ids, packed_id]))[len(greedy_ids)]

    for _ in range(2):
        base_ids = range(0, VOCAB_SIZE * FORM_COUNT, FORM_COUNT)
        base_id = max(base_ids, key=lambda packed_id: score_next(packed_id).token_log_prob)
        form_ids = range(base_id, base_id + FORM_COUNT)
        greedy_ids.append(max(form_ids, key=lambda packed_id: score_next(packed_id).form_log_prob))
    batch = Batch.from_rows([SOURCES[0]], [TARGETS[3][:2]])
    greedy_batch = Batch.from_rows([SOURCES[0]], [np.array(greedy_ids)])
    assert greedy_batch.input_ids.tolist() == [START_ID * FORM_COUNT, *greedy_ids] != batch.input_ids.tolist()
    torch.testing.assert_close(
        model.teacher_force(batch, scheduled_sampling_prob=1.0).logits.vocab,
        model.teacher_force(greedy_batch).logits.vocab,
    )


def test_training_step_creates_no_reference_cycle():
    model = create_random_model(torch.float32)
    gc.disable()
    try:
        output = model.teacher_force(Batch.from_rows(SOURCES, TARGETS), return_alignments=True)
        references = weakref.ref(output.generator.project_to_vocab), weakref.ref(output.alignments[0].context)
        output.logits.vocab.sum().backward()
        del output
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_dropout_rate_and_mean():
    torch.manual_seed(0)
    outputs = apply_dropout(torch.ones(301, 333), 0.3, training=True)
    assert (outputs == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert outputs.mean().item() == pytest.approx(1, abs=0.01)
