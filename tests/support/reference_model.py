"""The whole model in float64, one example and one token at a time, independent of `modeling.layers`."""

import math
from typing import NamedTuple

import torch

from winsum.modeling.ops.bilstm import reference as bilstm_reference
from winsum.modeling.ops.decoder import reference as decoder_reference
from winsum.modeling.ops.decoder.types import EncoderOutput
from winsum.modeling.text.token_ids import END_ID, FORM_COUNT, START_ID


class StepOutput(NamedTuple):
    token_log_prob: torch.Tensor
    form_log_prob: torch.Tensor
    vocab_log_probs: torch.Tensor
    coverage_loss: torch.Tensor | float


def embed_token(model, packed_id):
    embedding = model.embedding
    case = 3 if packed_id == START_ID * FORM_COUNT else packed_id % 3
    no_space = packed_id % FORM_COUNT >= 3
    token_vector = embedding.token_weight[packed_id // FORM_COUNT] * model.settings.embedding_size**0.5
    return token_vector + embedding.case_weight[case] + no_space * embedding.no_space_weight[0]


def encode_source(model, source):
    """Returns the states [S, D] and the final state [D]."""
    token_ids = [packed_id // FORM_COUNT for packed_id in source]
    count_vector, position_vector = 4 * model.embedding.feature_weight
    states = torch.stack(
        [
            embed_token(model, packed_id)
            + math.log(token_ids.count(packed_id // FORM_COUNT)) * count_vector
            + (position / len(source) - 0.5) * position_vector
            for position, packed_id in enumerate(source)
        ]
    )[:, None]
    for forward, backward in zip(model.encoder.forward_layers, model.encoder.backward_layers, strict=True):
        states, final_state = bilstm_reference.run_bilstm(states, torch.tensor([len(source)]), forward, backward)
    return states[:, 0], final_state[0]


def compute_document_vector(model, states):
    return (model.document_encoder.weight @ states.max(0).values + model.document_encoder.bias).tanh()


def decode_inputs(model, source, input_ids, states, final_state, gate_bias):
    attention = model.decoder.attention
    weights = model.decoder.collect_weights(torch.float64)
    if model.settings.pointer:
        weights = weights._replace(
            query_weight=torch.cat([attention.query_weight, 2 * attention.cue_weight]),
            query_bias=torch.cat([states.new_zeros(len(attention.query_weight)), 2 * attention.cue_bias]),
        )
    encoder_output = EncoderOutput(
        states=states[:, None],
        keys=(states if attention.key_weight is None else states @ attention.key_weight.T)[:, None],
        source_index=torch.tensor([0]),
        lengths=torch.tensor([len(source)]),
        token_ids=torch.as_tensor(source)[None] // FORM_COUNT,
        pointer_keys=(states @ attention.pointer_key_weight.T if model.settings.pointer else states[:, :0])[None],
        final_state=final_state[None],
        document_vector=None,
        gate_bias=None,
        output_bias=None,
    )
    embedded = torch.stack([embed_token(model, packed_id) for packed_id in input_ids])
    gate_inputs = embedded @ model.decoder.input_weight.T + model.decoder.biases[0] + gate_bias
    token_ids = torch.tensor(input_ids) // FORM_COUNT
    return decoder_reference.decode_sequence(weights, encoder_output, token_ids, gate_inputs, [1] * len(input_ids))


def iterate_steps(model, source, target, length_condition=(0.0, 0.0)):
    """Yields a `StepOutput` for each token of `target` and for the end token."""
    generator = model.generator
    states, final_state = encode_source(model, source)
    gate_size = 4 * len(final_state)
    biases = states.new_zeros(gate_size + sum(generator.output_sizes))
    if model.document_encoder:
        biases = model.document_encoder.conditioning_weight @ compute_document_vector(model, states)
    if model.length_conditioning_weight is not None:
        biases = biases + 4 * states.new_tensor(length_condition) @ model.length_conditioning_weight
    input_ids = [START_ID * FORM_COUNT, *target]
    decoded = decode_inputs(model, source, input_ids, states, final_state, biases[:gate_size])
    for packed_id, features, pointer_logits, coverage in zip([*target, END_ID * FORM_COUNT], *decoded[:3], strict=True):
        token_id = packed_id // FORM_COUNT
        outputs = torch.cat(
            [
                generator.weight @ features + generator.bias,
                generator.no_space_weight @ features + generator.no_space_bias,
            ]
        )
        attentional, case_logits, gate, no_space_logit = (outputs + biases[gate_size:]).split(generator.output_sizes)
        vocab_weight = model.embedding.token_weight if generator.vocab_weight is None else generator.vocab_weight
        vocab_probs = (vocab_weight @ attentional.tanh() + generator.vocab_bias).softmax(0)
        probability = vocab_probs[token_id]
        if model.settings.pointer:
            copy_prob = pointer_logits.softmax(0)[torch.as_tensor(source) // FORM_COUNT == token_id].sum()
            probability = gate[0].sigmoid() * probability + (1 - gate[0].sigmoid()) * copy_prob
        coverage_loss = torch.minimum(pointer_logits.softmax(0), coverage).sum() if model.settings.coverage else 0.0
        case_log_prob = (case_logits + 8 * generator.token_case_bias[token_id]).log_softmax(0)[packed_id % 3]
        no_space_prob = (no_space_logit + 8 * generator.token_no_space_bias[token_id]).sigmoid()[0]
        spacing_prob = no_space_prob if packed_id % FORM_COUNT >= 3 else 1 - no_space_prob
        yield StepOutput(probability.log(), case_log_prob + spacing_prob.log(), vocab_probs.log(), coverage_loss)


def compute_objective(model, source, target, label_smoothing=0.0, length_condition=(0.0, 0.0)):
    objective = sum(
        -(1 - label_smoothing) * step.token_log_prob
        - label_smoothing * step.vocab_log_probs.mean()
        - step.form_log_prob
        + model.settings.coverage * step.coverage_loss
        for step in iterate_steps(model, source, target, length_condition)
    )
    if model.document_encoder:
        document_vector = compute_document_vector(model, encode_source(model, source)[0])
        log_probs = (model.embedding.token_weight @ document_vector + model.document_encoder.log_prior).log_softmax(0)
        objective = objective - 0.3 * sum(log_probs[packed_id // FORM_COUNT] for packed_id in target)
    return objective
