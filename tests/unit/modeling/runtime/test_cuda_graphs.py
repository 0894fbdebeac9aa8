"""The preconditions of CUDA graphs, and the graph cache with a tracing recorder on a CPU."""

import numpy as np
import pytest
import torch

from tests.support import graph_recorders
from tests.support.factories import (
    ATTENTION_WINDOWS,
    create_constraint_tables,
    create_random_model,
    create_random_rows,
    get_trainable_parameters,
)
from winsum.data_tools.batching.sampler import BucketBatchSampler
from winsum.modeling.batch import Batch, pad_pairs
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.runtime import cuda_graphs
from winsum.modeling.runtime.shapes import round_up
from winsum.modeling.runtime.transfer import PackedArrays
from winsum.modeling.search.beam_search import BeamSearch
from winsum.modeling.search.torch_runtime import TorchRuntime
from winsum.modeling.settings import SearchSettings
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.engine.engine import Engine
from winsum.trainer.engine.executor import LikelihoodObjective, MicroBatch
from winsum.trainer.settings import OptimizerSettings
from winsum.trainer.stages.graph_trial import run_graph_trial

SOURCES = create_random_rows([30, 1, 4, 17])
TARGETS = create_random_rows([2, 5, 1, 7], seed=1)


def create_micro_batch(sources, targets):
    return MicroBatch(PackedArrays.from_arrays(pad_pairs(sources, targets, static_shapes=True)), seed=0)


@pytest.fixture
def recorder(monkeypatch):
    graph_recorders.disable_onednn(monkeypatch.setattr)
    return graph_recorders.TracingRecorder()


@pytest.mark.parametrize("window", ATTENTION_WINDOWS)
def test_forward_backward_and_beam_step_do_not_synchronize(window):
    """A meta tensor has no data, so reading a value, or a shape that depends on one, raises."""
    model = create_random_model(torch.bfloat16, window=window, coverage=1.0, dropout=0.1).to("meta")
    batch = Batch.from_rows(SOURCES, TARGETS, static_shapes=True).to(torch.device("meta"))
    TrainingLoss(0.1, 0.5)(model, batch)[0].backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in get_trainable_parameters(model))
    with torch.no_grad():
        runtime = TorchRuntime(model, create_constraint_tables(model))
        runtime.on_gpu = True
        runtime.concatenate_on_host = lambda traces: np.zeros((4, sum(trace.shape[1] for trace in traces), 6))
        assert BeamSearch(runtime, SOURCES, SearchSettings(beam_size=2)).find_hypotheses() == [[]] * 4


def test_optimizer_step_does_not_synchronize():
    engine = Engine(create_random_model(torch.float16), OptimizerSettings(), DistributedContext())
    synchronizing_calls = []

    class SynchronizationRecorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            synchronizing_calls.extend({str(function)} & {"aten._local_scalar_dense.default", "aten.nonzero.default"})
            return function(*args, **kwargs or {})

    with SynchronizationRecorder():
        metrics = engine.train_step(
            [create_micro_batch(SOURCES, TARGETS)], LikelihoodObjective(TrainingLoss(), True), 0.05, 1e-3
        )
        engine.update_ema(1)
        assert synchronizing_calls == []
        metrics[0].item()
    assert len(synchronizing_calls) == 1


def test_static_batches_share_shapes():
    assert len({round_up(length, 2, 32) for length in range(1, 801)}) <= 10
    first, second = (
        create_micro_batch(create_random_rows(lengths), create_random_rows(lengths[::-1]))
        for lengths in ([2, 7, 1], [5, 3, 4])
    )
    assert first.pairs.layout == second.pairs.layout


def test_shapes_fit_graph_cache_with_batch_tokens():
    rng = np.random.default_rng(0)
    source_lengths = rng.lognormal(5.5, 0.7, 40_000).clip(1, 800).astype(int)
    target_lengths = rng.lognormal(3, 0.7, 40_000).clip(1, 128).astype(int)
    sampler = BucketBatchSampler(source_lengths, target_lengths, 0, 1, 32_000)
    shapes = set()
    for step in range(len(sampler)):
        sources, targets = (
            [np.full(length, 99) for length in lengths[sampler[step][::4]]]
            for lengths in (source_lengths, target_lengths)
        )
        batch = Batch.from_rows(sources, targets, static_shapes=True)
        shapes.add((batch.source_ids.shape, batch.step_sizes))
    assert len(shapes) < min(len(sampler), cuda_graphs.MAX_GRAPH_COUNT) / 2


def test_packed_arrays_use_one_buffer():
    pairs = pad_pairs(SOURCES, TARGETS, np.arange(4.0))
    packed = PackedArrays.from_arrays(pairs)
    tensors = packed.create_views(packed.copy_buffer(torch.device("cpu")))
    torch.testing.assert_close(tensors, list(map(torch.from_numpy, pairs)))
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1


def test_replayed_steps_match_eager_and_are_captured_once_per_shape(recorder, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_COUNT", 2)
    source_lengths = [9, 40, 30, 50, 70, 5, 90]  # shapes 1 2 1 2 3 1 3; shape 1 is evicted before its last use
    states = []
    for graph_cache in (None, cuda_graphs.CudaGraphCache(recorder)):
        model = create_random_model(torch.float32, coverage=1.0)
        engine = Engine(model, OptimizerSettings(), DistributedContext(), graph_cache)
        for seed, length in enumerate(source_lengths):
            targets = create_random_rows([2, 5], seed)
            micro_batches = [
                create_micro_batch(create_random_rows([length, 3], seed + offset), targets) for offset in (0, 9)
            ]
            engine.train_step(micro_batches, LikelihoodObjective(TrainingLoss(0.1), True), 0.1, 0.01 / (seed + 1))
        states.append(engine.state_dict())
    torch.testing.assert_close(*states)
    assert recorder.capture_count == 5  # four batch shapes and the optimizer step


def test_replayed_fp16_step_reads_current_loss_scale(recorder):
    gradient_norms = []
    model = create_random_model(torch.float16)
    engine = Engine(model, OptimizerSettings(), DistributedContext(), cuda_graphs.CudaGraphCache(recorder))
    micro_batch = create_micro_batch(create_random_rows([3]), create_random_rows([1]))
    for loss_scale in (512, 2048):
        engine.counters.loss_scale.fill_(loss_scale)
        gradient_norms.append(
            engine.train_step([micro_batch], LikelihoodObjective(TrainingLoss(), True), 1, 0)[0].item()
        )
    assert gradient_norms[1] == pytest.approx(gradient_norms[0], rel=0.01)


def test_graph_trial_captures_likelihood_optimizer_and_policy_gradient(recorder):
    model = create_random_model(torch.float32, window="global")
    eager, replayed = (
        run_graph_trial(TrainingLoss(), True, model, cache) for cache in (None, cuda_graphs.CudaGraphCache(recorder))
    )
    torch.testing.assert_close(replayed, eager)
    assert replayed[-1] == recorder.capture_count == 3


@torch.no_grad()
def test_replayed_beam_search_matches_eager(recorder):
    model = create_random_model(coverage=1.0, decoder_layers=2).eval()
    settings = SearchSettings(beam_size=3, max_length=6)
    results = []
    for graph_cache in (None, cuda_graphs.CudaGraphCache(recorder)):
        runtime = TorchRuntime(model, create_constraint_tables(model), graph_cache=graph_cache)
        runtime.on_gpu = graph_cache is not None
        searches = [BeamSearch(runtime, create_random_rows([30, 1, 17], seed), settings) for seed in (0, 1)]
        summaries = [
            hypothesis.packed_ids
            for search in searches
            for hypotheses in search.find_hypotheses()
            for hypothesis in hypotheses
        ]
        results.append((summaries, np.round(searches[1].compute_mean_log_probs(summaries[:3]), 9).tolist()))
    assert results[0] == results[1]
    assert recorder.capture_count == 3  # the first beam step, the later beam steps, and scoring
