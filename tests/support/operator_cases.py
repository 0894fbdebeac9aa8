"""Inputs of odd sizes for each operator, and the comparison of a backend with the float64 reference."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

from tests.support.factories import ATTENTION_SCORES, ATTENTION_WINDOWS, create_random_model
from winsum.modeling.ops.bilstm import BILSTM, LstmWeights
from winsum.modeling.ops.decoder import DECODER_SEQUENCE
from winsum.modeling.ops.decoder.types import POINTER_SIZE, EncoderOutput
from winsum.modeling.ops.dispatch import Operator
from winsum.modeling.ops.embedding import EMBEDDING
from winsum.modeling.ops.loss import BAG_OF_WORDS_LOSS, TOKEN_LOSS, TOKEN_PROBABILITIES
from winsum.modeling.ops.pooling import MAX_POOL
from winsum.modeling.text.token_ids import FORM_COUNT


class OperatorCase(NamedTuple):
    operator: Operator
    # (create_activation, dtype) -> arguments. float64 tensors are cast to fp32, and activations to `dtype`.
    create_arguments: Callable
    select_outputs: Callable = lambda outputs, arguments: outputs
    is_differentiable: bool = True


def create_random_tensor(*shape, scale=1.0):
    return scale * torch.randn(shape, dtype=torch.float64)


def create_bilstm_arguments(to_activation, dtype, hidden_size, lengths=(3, 1, 5, 4, 5), input_size=9):
    directions = [
        LstmWeights(
            create_random_tensor(4 * hidden_size, input_size, scale=input_size**-0.5),
            create_random_tensor(4 * hidden_size, hidden_size, scale=hidden_size**-0.5),
            create_random_tensor(4 * hidden_size),
        )
        for _ in range(2)
    ]
    inputs = create_random_tensor(max(lengths) + 2, len(lengths), input_size)
    return to_activation(inputs), torch.tensor(lengths), *directions


def mask_bilstm_padding(outputs, arguments):
    states, final_state = outputs
    lengths = arguments[1]
    return states * (torch.arange(len(states), device=lengths.device)[:, None] < lengths)[..., None], final_state


def create_pooling_arguments(to_activation, dtype):
    """The values along a position axis are distinct in bf16, so that the argmax is unique."""
    states = torch.rand(37, 5, 11).argsort(0).double() / 32 - 0.75
    return to_activation(states), torch.tensor([37, 1, 20, 33, 2])


def create_decoder_arguments(
    to_activation,
    dtype,
    source_index=(0, 1, 2, 3, 4),
    step_sizes=(5, 5, 4, 2, 1),
    source_lengths=(23, 1, 4, 17, 9),
    hidden_size=7,
    **settings,
):
    model = create_random_model(hidden_size=hidden_size, **settings).requires_grad_(False)
    size = 2 * hidden_size
    source_index = torch.tensor(source_index)
    row_count = len(source_index)
    width = max(source_lengths) + 2
    states = to_activation(create_random_tensor(width, len(source_lengths), size, scale=size**-0.5).tanh())
    is_additive = model.settings.score == "additive"
    encoder_output = EncoderOutput(
        states=states,
        keys=to_activation(create_random_tensor(*states.shape[:2], hidden_size)) if is_additive else states,
        source_index=source_index,
        lengths=torch.tensor(source_lengths)[source_index],
        token_ids=torch.randint(3, (row_count, width)),  # few distinct tokens give long matches
        pointer_keys=to_activation(
            create_random_tensor(row_count, width, POINTER_SIZE * model.settings.pointer, scale=0.3)
        ),
        final_state=to_activation(create_random_tensor(row_count, size).tanh()),
        document_vector=create_random_tensor(row_count, 0),
        gate_bias=create_random_tensor(row_count, 0),
        output_bias=create_random_tensor(row_count, 0),
    )
    token_ids = torch.randint(3, (sum(step_sizes),))
    gate_inputs = create_random_tensor(sum(step_sizes), 4 * size)
    return model.decoder.collect_weights(dtype), encoder_output, token_ids, gate_inputs, step_sizes


def create_loss_arguments(to_activation, dtype, source_length, vocab_size=1031):
    pointer_logits = create_random_tensor(7, source_length)
    pointer_logits[2, 5:] = -torch.inf
    source_token_ids = torch.randint(4, (7, source_length or 3))
    token_ids = torch.tensor([0, 1, 2, 3, vocab_size - 1, 500, 1])
    vocab_logits = to_activation(create_random_tensor(7, vocab_size, scale=2))
    return vocab_logits, create_random_tensor(7), pointer_logits, source_token_ids, token_ids


def create_probability_arguments(to_activation, dtype, source_length):
    return create_loss_arguments(to_activation, dtype, source_length)[:4]


def create_bag_of_words_arguments(to_activation, dtype, is_ragged, vocab_size=1031):
    token_ids = torch.tensor([3, 3, vocab_size - 1, 3, 7, 0] * 18)
    rows = torch.randint(3, token_ids.shape) if is_ragged else None
    return to_activation(create_random_tensor(3, vocab_size)), create_random_tensor(vocab_size), token_ids, rows


def create_embedding_arguments(to_activation, dtype, is_source, size=131):
    weights = create_random_model(embedding_size=size).embedding.collect_weights()
    packed_ids = torch.randint(9 * FORM_COUNT, (3, 133) if is_source else (77,))
    return weights, packed_ids, dtype, torch.tensor([133, 1, 40]) if is_source else None


def create_decoder_case(**options):
    create_arguments = functools.partial(create_decoder_arguments, **options)
    return OperatorCase(DECODER_SEQUENCE, create_arguments, lambda outputs, arguments: outputs[:3])


CASES = {
    **{
        f"bilstm-{size}": OperatorCase(
            BILSTM, functools.partial(create_bilstm_arguments, hidden_size=size), mask_bilstm_padding
        )
        for size in (5, 131)
    },
    "pooling": OperatorCase(MAX_POOL, create_pooling_arguments),
    **{
        f"decoder-{window}-{score}": create_decoder_case(window=window, score=score)
        for window in ATTENTION_WINDOWS
        for score in ATTENTION_SCORES
    },
    "decoder-coverage": create_decoder_case(coverage=1.0, half_width=2, source_lengths=(141, 1, 4, 130, 9)),
    "decoder-predicted-coverage": create_decoder_case(window="predicted", coverage=1.0),
    "decoder-no-pointer": create_decoder_case(window="predicted", pointer=False),
    "decoder-layers": create_decoder_case(decoder_layers=3),
    "decoder-shared-sources": create_decoder_case(
        source_index=(1, 0, 0, 1, 1, 0), step_sizes=(6, 6, 6), source_lengths=(11, 19)
    ),
    "embedding-source": OperatorCase(EMBEDDING, functools.partial(create_embedding_arguments, is_source=True)),
    "embedding-target": OperatorCase(EMBEDDING, functools.partial(create_embedding_arguments, is_source=False)),
    "bag-of-words": OperatorCase(BAG_OF_WORDS_LOSS, functools.partial(create_bag_of_words_arguments, is_ragged=False)),
    "bag-of-words-ragged": OperatorCase(
        BAG_OF_WORDS_LOSS, functools.partial(create_bag_of_words_arguments, is_ragged=True)
    ),
    "probabilities": OperatorCase(
        TOKEN_PROBABILITIES, functools.partial(create_probability_arguments, source_length=141), is_differentiable=False
    ),
    "probabilities-no-pointer": OperatorCase(
        TOKEN_PROBABILITIES, functools.partial(create_probability_arguments, source_length=0), is_differentiable=False
    ),
    "loss": OperatorCase(TOKEN_LOSS, functools.partial(create_loss_arguments, source_length=19)),
    "loss-no-pointer": OperatorCase(TOKEN_LOSS, functools.partial(create_loss_arguments, source_length=0)),
}


def create_arguments(case, dtype, device):
    """Returns the same values for every `dtype`, with each floating-point tensor as a leaf that requires a gradient."""
    torch.manual_seed(0)
    activation_ids = set()

    def to_activation(tensor):
        rounded = tensor.bfloat16().double()
        activation_ids.add(id(rounded))
        return rounded

    @functools.cache
    def convert_tensor(tensor):
        if not tensor.is_floating_point():
            return tensor.to(device)
        is_compute_dtype = dtype == torch.float64 or id(tensor) in activation_ids
        is_indicator = tensor.numel() > 1 and bool(((tensor == 0) | (tensor == 1)).all())
        return tensor.detach().to(device, dtype if is_compute_dtype else torch.float32).requires_grad_(not is_indicator)

    return pytree.tree_map_only(torch.Tensor, convert_tensor, case.create_arguments(to_activation, dtype))


def compute_outputs_and_gradients(case, backend, dtype, device="cpu"):
    """Returns the outputs, and the gradients of a fixed random projection of them, as float64 CPU tensors."""
    arguments = create_arguments(case, dtype, device)
    inputs = [leaf for leaf in pytree.tree_leaves(arguments) if torch.is_tensor(leaf) and leaf.requires_grad]
    if not case.is_differentiable:
        with torch.no_grad():
            return [case.operator.get_implementation(backend)(*arguments).double().cpu()]
    outputs = pytree.tree_leaves(case.select_outputs(case.operator.get_implementation(backend)(*arguments), arguments))
    outputs = [output.masked_fill(output == -torch.inf, 0) for output in outputs]
    generator = torch.Generator().manual_seed(1)
    projection = sum((output * torch.randn(output.shape, generator=generator).to(device)).sum() for output in outputs)
    gradients = torch.autograd.grad(projection, inputs, materialize_grads=True)
    return [tensor.detach().double().cpu() for tensor in (*outputs, *gradients)]


def is_supported(case_name, backend, device="cpu"):
    case = CASES[case_name]
    return not case.operator.find_unsupported_reason(backend, *create_arguments(case, torch.float32, device))


@functools.cache
def compute_reference(case_name):
    return compute_outputs_and_gradients(CASES[case_name], "reference", torch.float64)


def compute_relative_errors(case_name, backend, dtype, device="cpu"):
    """Returns one error norm for each output and each gradient, relative to the norm of the reference."""
    actual_tensors = compute_outputs_and_gradients(CASES[case_name], backend, dtype, device)
    errors = []
    for actual, expected in zip(actual_tensors, compute_reference(case_name), strict=True):
        assert actual.shape == expected.shape
        errors.append((actual - expected).norm() / expected.norm().clamp(min=1e-6))
    return torch.stack(errors)
