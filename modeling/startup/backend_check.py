"""Selects the operators that run on Triton: those that support the model and match the torch backend on this device."""

import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from winsum.errors import InputError
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.ops.bilstm import BILSTM
from winsum.modeling.ops.decoder import DECODER_SEQUENCE
from winsum.modeling.ops.dispatch import enable_triton
from winsum.modeling.startup.isolated_check import (
    Failures,
    ModelSpec,
    assert_close_in_norm,
    format_error,
    generate_random_rows,
    run_isolated_check,
)

logger = logging.getLogger(__name__)
_SOURCE_LENGTHS = [131, 1, 40, 2, 17, 5] * 3  # more than one kernel tile of positions and of rows
_MIN_GRADIENT_NORM_FRACTION = 0.05  # of the largest parameter gradient; a smaller one is mostly rounding error


def select_triton_operators(
    backend: str,
    model: Seq2SeqModel,
    all_gather: Callable[[Any], list[Any]] = lambda value: [value],
    log_selection: bool = True,
) -> list[str]:
    """Resolves `backend` ("auto", "triton" or "torch") to the names for `enable_triton`, equal on all ranks."""
    if backend == "auto" and model.device.type != "cuda":
        return []
    reasons = _find_unsupported_reasons(backend, model)
    if names := [name for name in _TRIALS if name not in reasons]:
        failures = run_isolated_check(_compare_with_torch_backend, names, ModelSpec.from_model(model), names)
        reasons |= {name: f"the start-up check failed: {reason}" for name, reason in failures.items()}
    for rank_reasons in all_gather(reasons):
        reasons = rank_reasons | reasons
    if log_selection:
        names_by_choice: dict[str, list[str]] = {}
        for name in _TRIALS:
            choice = f"torch ({reasons[name]})" if name in reasons else "triton (matches torch on this device)"
            names_by_choice.setdefault(choice, []).append(name)
        choices = [f"{', '.join(names)}: {choice}" for choice, names in names_by_choice.items()]
        logger.info("Operator backends: %s", "; ".join(choices))
    return [name for name in _TRIALS if name not in reasons]


def _find_unsupported_reasons(backend: str, model: Seq2SeqModel) -> dict[str, str]:
    if backend == "torch":
        return dict.fromkeys(_TRIALS, "--backend torch")
    reason: str | None = "triton is not installed"
    if importlib.util.find_spec("triton"):
        reason = BILSTM.find_unsupported_reason("triton", model.embedding.token_weight)
    if reason and backend == "triton":
        raise InputError(f"--backend triton requires a CUDA GPU and the triton package, but {reason}")
    if reason:
        return dict.fromkeys(_TRIALS, reason)
    reason = DECODER_SEQUENCE.find_unsupported_reason("triton", model.decoder.collect_weights(model.dtype))
    return {DECODER_SEQUENCE.name: reason} if reason else {}


def _compare_with_torch_backend(model: Seq2SeqModel, names: list[str]) -> Failures:
    failures = {}
    for name in names:
        batch = _create_trial_batch(name, model)
        try:
            expected_outputs, expected_gradients = _compute_outputs_and_gradients(_TRIALS[name], model, batch)
            with enable_triton([name]):
                outputs, gradients = _compute_outputs_and_gradients(_TRIALS[name], model, batch)
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                assert_close_in_norm(actual, expected, model.dtype, "Triton output differs from torch output")
            min_norm = _MIN_GRADIENT_NORM_FRACTION * max(float(gradient.norm()) for gradient in expected_gradients)
            for actual, expected in zip(gradients, expected_gradients, strict=True):
                assert_close_in_norm(
                    actual, expected, model.dtype, "Triton gradient differs from torch gradient", min_norm
                )
        except Exception as error:  # Triton's compiler and launcher errors share no base class
            failures[name] = format_error(error)
    return failures


def _create_trial_batch(operator_name: str, model: Seq2SeqModel) -> Batch:
    lengths = _SOURCE_LENGTHS
    if operator_name == DECODER_SEQUENCE.name:
        # A window around any position covers such a source, so rounding that moves an argmax changes no output.
        lengths = [min(length, model.settings.half_width + 1) for length in lengths]
    sources = generate_random_rows(model, lengths, seed=0)
    generated_tokens = generate_random_rows(model, [2] * len(sources), seed=1)
    targets = [np.concatenate([source[:5], tokens]) for source, tokens in zip(sources, generated_tokens, strict=True)]
    return Batch.from_rows(sources, targets, static_shapes=True).to(model.device)


def _compute_outputs_and_gradients(
    trial: Callable[..., list[Tensor]], model: Seq2SeqModel, batch: Batch
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    outputs = trial(model, batch)
    torch.manual_seed(0)
    # The factor keeps fp16 gradients, which are sums over all tokens, from overflowing.
    projection = sum((output * torch.rand(output.shape).to(output.device)).sum() for output in outputs) / 16
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return outputs, torch.autograd.grad(projection, parameters, materialize_grads=True)  # type: ignore[arg-type]


def _run_embedding(model: Seq2SeqModel, batch: Batch) -> list[Tensor]:
    source_embeddings = model.embedding(batch.source_ids, model.dtype, batch.source_lengths)
    return [source_embeddings, model.embedding(batch.input_ids, model.dtype)]


def _run_encoder(model: Seq2SeqModel, batch: Batch) -> list[Tensor]:
    states, final_state = model.encoder(_run_embedding(model, batch)[0], batch.source_lengths)
    is_valid = torch.arange(len(states), device=states.device)[:, None] < batch.source_lengths
    return [states * is_valid[..., None], final_state]


def _run_loss_and_decoder_step(model: Seq2SeqModel, batch: Batch) -> list[Tensor]:
    objective, _ = TrainingLoss(label_smoothing=0.1)(model, batch)
    with torch.no_grad():
        decoder = StepDecoder(model)
        encoder_output = model.encode(batch.source_ids, batch.source_lengths)
        attention = decoder.bind_attention(encoder_output)
        state = decoder.create_initial_state(encoder_output)
        for packed_ids in batch.input_ids.split(batch.step_sizes)[:3]:
            state, probabilities, _ = decoder(attention, state, packed_ids)
    return [objective, probabilities]


# The operators before max pooling are compared directly, because their rounding can move its argmax.
_TRIALS = {
    "embedding": _run_embedding,
    "bilstm": _run_encoder,
    "pooling": _run_loss_and_decoder_step,
    "decoder": _run_loss_and_decoder_step,
    "loss": _run_loss_and_decoder_step,
}
OPERATOR_NAMES = tuple(_TRIALS)  # every operator with a Triton backend
