"""Times teacher forcing and greedy decoding for every attention window and score, on random tokens."""

import argparse
import itertools
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import describe_machine, format_table_header, format_table_row, measure_seconds
from winsum.console import write_stdout
from winsum.modeling.batch import pad_source_tensors
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.ops.decoder import decode_sequence
from winsum.modeling.ops.decoder.types import EncoderOutput
from winsum.modeling.ops.vocab_ops import topk_indices
from winsum.modeling.runtime.precision import DTYPES, select_precision
from winsum.modeling.settings import ModelSettings
from winsum.modeling.text.token_ids import FIRST_TEXT_TOKEN_ID, FORM_COUNT
from winsum.settings import build_settings

VOCAB_SIZE = 8000


def run_forward_backward(model: Seq2SeqModel, encoder_output: EncoderOutput, step_count: int) -> None:
    """Includes the gradient of `encoder_output`. Excludes the encoder and the output layer."""
    encoder_output = EncoderOutput(
        *(tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in encoder_output)
    )
    output = decode_sequence(
        model.decoder.collect_weights(model.dtype),
        encoder_output,
        encoder_output.token_ids[:, 0].repeat(step_count),
        encoder_output.gate_bias.repeat(step_count, 1),
        [len(encoder_output.lengths)] * step_count,
    )
    (output.features.sum() + output.pointer_logits[:, 0].sum()).backward()


@torch.inference_mode()
def decode_greedily(model: Seq2SeqModel, source_ids: Tensor, lengths: Tensor, step_count: int) -> None:
    """Excludes the search constraints, because random tokens form no words."""
    decoder = StepDecoder(model)
    encoder_output = model.encode(source_ids, lengths)
    attention = decoder.bind_attention(encoder_output)
    state = decoder.create_initial_state(encoder_output)
    packed_ids = source_ids[:, 0]
    for _ in range(step_count):
        state, probabilities, form_logits = decoder(attention, state, packed_ids)
        packed_ids = decoder.generator.pack_with_best_form(form_logits, topk_indices(probabilities, 1)[:, 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source-length", type=int, default=2000)
    parser.add_argument("--summary-length", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--hidden-size", type=int, default=128)
    parser.add_argument("--windows", nargs="+", default=["guided", "predicted", "notebook", "global"])
    parser.add_argument("--scores", nargs="+", default=["general", "dot", "additive"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    precision = select_precision("auto", torch.device("cpu"))
    step_count = options.summary_length
    sources = np.random.default_rng(0).integers(
        FIRST_TEXT_TOKEN_ID * FORM_COUNT, VOCAB_SIZE * FORM_COUNT, (options.batch_size, options.source_length)
    )
    source_ids, lengths = pad_source_tensors(list(sources))

    workloads = {}
    for window, score in itertools.product(options.windows, options.scores):
        values = {"window": window, "score": score, "hidden_size": options.hidden_size}
        model = Seq2SeqModel(build_settings(ModelSettings, values), VOCAB_SIZE, DTYPES[precision]).eval()
        with torch.no_grad():
            encoder_output = model.encode(source_ids, lengths)
        workloads[window, score] = [
            partial(run_forward_backward, model, encoder_output, step_count),
            partial(decode_greedily, model, source_ids, lengths, step_count),
        ]
    rounds = [
        {variant: list(map(measure_seconds, functions)) for variant, functions in workloads.items()}
        for _ in range(options.rounds)
    ]

    shape = f"{options.batch_size} sources of {options.source_length:,} tokens, {step_count} steps"
    write_stdout(f"{describe_machine()}, {precision}: {shape}\n")
    write_stdout(format_table_header("Window", "Score", "Step, forward and backward (ms)", "Greedy decoding (texts/s)"))
    for variant in workloads:
        training_seconds, decoding_seconds = map(median, zip(*(timings[variant] for timings in rounds), strict=True))
        cells = [f"{1000 * training_seconds / step_count:.2f}", f"{options.batch_size / decoding_seconds:,.0f}"]
        write_stdout(format_table_row([*variant, *cells]))


if __name__ == "__main__":
    main()
