"""Times training on a GPU: a step beside textbook PyTorch and the torch backend, each operator, and whole runs.

Without a GPU it runs the torch backend in fp32, which only shows that the benchmark works.
"""

import argparse
import collections
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.textbook import create_textbook_step
from winsum.console import write_stdout
from winsum.data_tools.batching.sampler import BucketBatchSampler
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.prepared import Corpus
from winsum.data_tools.settings import DataSettings
from winsum.modeling.batch import Batch, pad_pairs, unpack_token_ids
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.ops.decoder import arrange_pointer_keys, decode_sequence
from winsum.modeling.ops.dispatch import enable_triton
from winsum.modeling.ops.loss import compute_token_log_probs
from winsum.modeling.ops.pooling import max_pool_states
from winsum.modeling.runtime.cuda_graphs import CudaGraphCache, CudaGraphRecorder, TensorDict
from winsum.modeling.runtime.precision import select_device
from winsum.modeling.runtime.transfer import PackedArrays
from winsum.modeling.settings import ModelSettings
from winsum.modeling.startup.backend_check import OPERATOR_NAMES
from winsum.modeling.startup.isolated_check import generate_random_rows
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.engine.engine import Engine
from winsum.trainer.engine.executor import LikelihoodObjective, MicroBatch
from winsum.trainer.settings import OptimizerSettings

DEVICE = select_device(None)
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
BACKENDS = {"torch": (), "triton": OPERATOR_NAMES} if ON_GPU else {"torch": ()}
BATCH_COUNT = 12
OPERATOR_SHAPES = {"small": (64, 32, 8), "large": (512, 256, 24)}  # batch size, source length, target length
type Rows = list[np.ndarray]


def measure_milliseconds(calls: Sequence[Callable[[], object]], round_count: int) -> float:
    """The median over rounds of the mean time per call, after one untimed round."""
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    durations = []
    for _ in range(1 + round_count):
        synchronize()
        start_time = time.perf_counter()
        for call in calls:
            call()
        synchronize()
        durations.append(1e3 * (time.perf_counter() - start_time) / len(calls))
    return statistics.median(durations[1:])


def profile_kernels(calls: Sequence[Callable[[], object]]) -> dict[str, tuple[float, float]]:
    """For each kernel name, its microseconds and launches per call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            totals[event.name] += np.array([event.device_time, 1]) / len(calls)
    return {name: tuple(total) for name, total in sorted(totals.items(), key=lambda item: -item[1][0])}


def create_step_calls(settings: ModelSettings, vocab_size: int, batches: list[tuple[Rows, Rows]]) -> list[Callable]:
    """Each call copies a padded batch to the device, and runs forward, backward, clipping, Adam and the EMA."""
    graph_cache = CudaGraphCache(CudaGraphRecorder(DEVICE)) if ON_GPU else None
    model = Seq2SeqModel(settings, vocab_size, DTYPE).to(DEVICE)
    engine = Engine(model, OptimizerSettings(), DistributedContext(), graph_cache)
    objective = LikelihoodObjective(TrainingLoss(OptimizerSettings.label_smoothing), static_shapes=ON_GPU)

    def run_step(micro_batch: MicroBatch) -> None:
        engine.train_step([micro_batch], objective, 1e-3, 1e-3)
        engine.update_ema(1000 + micro_batch.seed)

    packed_batches = [PackedArrays.from_arrays(pad_pairs(*batch, static_shapes=ON_GPU)) for batch in batches]
    return [partial(run_step, MicroBatch(pairs, seed)) for seed, pairs in enumerate(packed_batches)]


def benchmark_steps(corpus: Corpus, options: argparse.Namespace) -> None:
    sampler = BucketBatchSampler(corpus.sources.lengths, corpus.summaries.lengths, 0, options.batch_size)
    batches = [
        (corpus.sources.get_rows(sampler[step]), corpus.summaries.get_rows(sampler[step]))
        for step in range(BATCH_COUNT)
    ]
    source_length, target_length = np.mean([[max(map(len, rows)) for rows in batch] for batch in batches], 0)
    write_stdout(
        f"\nA step at batch {options.batch_size}: the mean of {BATCH_COUNT} batches, whose longest source averages "
        f"{source_length:.0f} tokens and longest target {target_length:.0f}\n\n"
        "| Hidden size | System | ms | Examples/s | Speed-up | Kernels |\n|---|---|---|---|---|---|"
    )
    for hidden_size in options.hidden_sizes:
        settings = ModelSettings(hidden_size=hidden_size, embedding_size=min(hidden_size, 256))
        textbook_step = create_textbook_step(settings, len(corpus.tokenizer), DEVICE, DTYPE)
        baseline = measure_milliseconds([partial(textbook_step, *batch) for batch in batches], 1)
        write_stdout(
            f"| {hidden_size} | textbook | {baseline:.2f} | {1e3 * options.batch_size / baseline:,.0f} | 1 | |"
        )
        for backend, operator_names in BACKENDS.items():
            with enable_triton(operator_names):
                calls = create_step_calls(settings, len(corpus.tokenizer), batches)
                milliseconds = measure_milliseconds(calls, options.rounds)
                kernels = profile_kernels(calls) if ON_GPU else {}
            write_stdout(
                f"| {hidden_size} | {backend} | {milliseconds:.2f} | {1e3 * options.batch_size / milliseconds:,.0f} | "
                f"{baseline / milliseconds:.1f} | {sum(count for _, count in kernels.values()):,.0f} |"
            )
            for name, (microseconds, count) in list(kernels.items())[: options.top_kernels]:
                write_stdout(f"    {microseconds:6.0f} µs {count:5.1f}× {name.replace('at::native::', '')[:130]}")


def create_operator_calls(model: Seq2SeqModel, batch: Batch) -> dict[str, tuple[Callable[[], Any], list[Tensor]]]:
    """For each operator: a function that returns its outputs, and the inputs to differentiate."""
    with torch.no_grad():
        encoder_output = model.encode(batch.source_ids, batch.source_lengths)
        output = model.teacher_force(batch)
        embedded = model.embedding(batch.source_ids, model.dtype, batch.source_lengths)
        gate_inputs = batch.repeat_for_inputs(encoder_output.gate_bias)
        _, keys = model.decoder.attention.project_keys(encoder_output.states)
    states = encoder_output.states
    logits = output.logits
    for tensor in (embedded, states, keys, gate_inputs, logits.vocab, logits.pointer):
        tensor.requires_grad_()

    def run_decoder() -> Any:
        memory = encoder_output._replace(pointer_keys=arrange_pointer_keys(model.settings, keys))
        weights = model.decoder.collect_weights(model.dtype)
        return decode_sequence(weights, memory, unpack_token_ids(batch.input_ids), gate_inputs, batch.step_sizes)[:1]

    loss_arguments = (
        logits.vocab,
        logits.gate,
        logits.pointer,
        output.source_token_ids,
        unpack_token_ids(batch.target_ids),
    )
    return {
        "embedding": (
            lambda: [model.embedding(batch.source_ids, model.dtype, batch.source_lengths)],
            [*model.embedding.parameters()],
        ),
        "bilstm": (lambda: model.encoder(embedded, batch.source_lengths), [embedded, *model.encoder.parameters()]),
        "pooling": (lambda: [max_pool_states(states, batch.source_lengths)], [states]),
        "decoder": (run_decoder, [states, keys, gate_inputs, model.decoder.weights[0]]),
        "loss": (lambda: compute_token_log_probs(*loss_arguments), [logits.vocab, logits.pointer]),
    }


def run_forward_backward(compute_outputs: Callable[[], Any], inputs: list[Tensor], _: TensorDict) -> TensorDict:
    outputs = compute_outputs()
    return {"gradient": torch.autograd.grad(outputs, inputs, [output.detach() for output in outputs])[0]}


def benchmark_operators(corpus: Corpus, options: argparse.Namespace) -> None:
    write_stdout(
        "\nEach operator's forward and backward pass at hidden size 128, in a CUDA graph (torch: cuDNN and ATen)\n\n"
        f"| Shape (batch, source, target) | Operator | {' | '.join(f'{name}, ms' for name in BACKENDS)} |\n"
        + "|---" * (2 + len(BACKENDS))
        + "|"
    )
    model = Seq2SeqModel(ModelSettings(), len(corpus.tokenizer), DTYPE).to(DEVICE).eval()
    for shape in list(OPERATOR_SHAPES.values())[: None if ON_GPU else 1]:
        batch_size, source_length, target_length = shape
        sources = generate_random_rows(model, [source_length] * batch_size, 0)
        targets = generate_random_rows(model, [target_length - 1] * batch_size, 1)
        batch = Batch.from_rows(sources, targets, static_shapes=True).to(model.device)
        for name, arguments in create_operator_calls(model, batch).items():
            durations = []
            for operator_names in BACKENDS.values():
                with enable_triton(operator_names):
                    function = partial(run_forward_backward, *arguments)
                    call = CudaGraphRecorder(DEVICE)(function, {}) if ON_GPU else partial(function, {})
                    durations.append(f"{measure_milliseconds([call] * (20 if ON_GPU else 1), options.rounds):.3f}")
            write_stdout(f"| {shape} | {name} | {' | '.join(durations)} |")


def run_training(data: str | None, *flags: str) -> tuple[float, list[dict[str, Any]], dict[str, Any]]:
    """Returns the seconds from process start to exit, the logged metrics and the report."""
    with tempfile.TemporaryDirectory() as directory:
        command = [
            sys.executable,
            "-m",
            "winsum",
            "train",
            f"--output-dir={directory}",
            "--wandb-mode=disabled",
            *flags,
        ]
        start_time = time.perf_counter()
        process = subprocess.run(command + [f"--data={data}"] * bool(data), capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            raise SystemExit(process.stderr)
        records = list(map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines()))
        return seconds, records, json.loads(Path(directory, "report.json").read_text())


def benchmark_runs(corpus: Corpus, options: argparse.Namespace) -> None:
    """The first run also fills the kernel and start-up caches for the second."""
    flags = [f"--batch-size={options.batch_size}", f"--max-steps={options.steps}", f"--eval-every={options.steps}"]
    _, records, _ = run_training(options.data, *flags, "--tune-search=false")
    rates = [record["train/examples_per_second"] for record in records if "train/loss" in record]
    rate = statistics.median(rates[len(rates) // 2 :])
    write_stdout(f"\nThe main stage as logged at batch {options.batch_size}, second half: {rate:,.0f} examples/s")
    seconds, _, report = run_training(options.data)
    scores = report["model"]
    write_stdout(f"A default run: {seconds:.1f} s, test ROUGE-1/2 {scores['rouge1']:.1f} / {scores['rouge2']:.1f}")


def main() -> None:
    sections = {"steps": benchmark_steps, "operators": benchmark_operators, "runs": benchmark_runs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="as for training; by default synthetic reviews")
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[128, 256, 512])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1000, help="of the run that measures the main stage")
    parser.add_argument("--top-kernels", type=int, default=0, help="also list each step's slowest kernels")
    options = parser.parse_args()
    corpus = CorpusBuilder(DataSettings(data=options.data)).prepare_corpus()
    write_stdout(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}, {DTYPE}")
    for section in options.sections:
        sections[section](corpus, options)


if __name__ == "__main__":
    main()
