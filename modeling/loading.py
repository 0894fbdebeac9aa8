"""Loads a trained model for inference in torch: selects its device and precision, and enables CUDA graphs."""

import functools
from pathlib import Path
from typing import Any

import torch

from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.runtime.cuda_graphs import CudaGraphCache
from winsum.modeling.runtime.executor import run_fork_safe
from winsum.modeling.runtime.precision import DTYPES, select_device, select_precision, supports_int8
from winsum.modeling.search.beam_search import BeamSearch
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.torch_runtime import TorchRuntime
from winsum.modeling.serialization.weights import TorchBundle, load_bundle
from winsum.modeling.settings import SearchSettings
from winsum.modeling.startup.graph_check import create_verified_graph_cache
from winsum.modeling.startup.isolated_check import generate_random_rows


def load_torch_model(
    directory: Path, device: Any, precision: str, cuda_graphs: bool | None
) -> tuple[TorchBundle, TorchRuntime]:
    selected_device = select_device(device)
    dtype = DTYPES[select_precision(precision, selected_device)]
    bundle = run_fork_safe(lambda: load_bundle(directory))
    bundle.model.to(selected_device).requires_grad_(False)
    bundle.model.dtype = dtype
    tables = ConstraintTables.from_tokenizer(bundle.tokenizer, bundle.lexicon)
    graph_cache = create_verified_graph_cache(cuda_graphs, bundle.model, functools.partial(_run_trial_search, tables))
    int8 = precision == "auto" and supports_int8(selected_device)
    return bundle, TorchRuntime(bundle.model, tables, int8, graph_cache)


@torch.no_grad()
def _run_trial_search(
    tables: ConstraintTables, model: Seq2SeqModel, graph_cache: CudaGraphCache | None
) -> list[torch.Tensor]:
    """Returns best scores and mean log-probabilities for two batches of one shape: a capture, then a replay."""
    runtime = TorchRuntime(model.eval(), tables, graph_cache=graph_cache)
    outputs = []
    for seed in range(2):
        sources = generate_random_rows(model, [30, 9, 17, 4], seed)
        search = BeamSearch(runtime, sources, SearchSettings(beam_size=3, max_length=5))
        best_scores = [
            max((hypothesis.score for hypothesis in hypotheses), default=torch.nan)
            for hypotheses in search.find_hypotheses()
        ]
        mean_log_probs = search.compute_mean_log_probs([source[:3].tolist() for source in sources])
        outputs += [torch.tensor(best_scores), torch.tensor(mean_log_probs)]
    return outputs
