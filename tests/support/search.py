"""Beam search on random models, with every token treated as a complete word."""

import torch

from tests.support.factories import create_constraint_tables, create_random_rows
from winsum.modeling.search.beam_search import BeamSearch
from winsum.modeling.search.torch_runtime import TorchRuntime
from winsum.modeling.settings import SearchSettings

SOURCES = create_random_rows([30, 1, 4, 17, 12, 9, 25, 40, 2, 6, 8, 21])


def create_search(model, sources, graph_cache=None, **settings):
    runtime = TorchRuntime(model.eval(), create_constraint_tables(model), graph_cache=graph_cache)
    return BeamSearch(runtime, sources, SearchSettings(**settings))


@torch.no_grad()
def run_search(model, sources, graph_cache=None, **settings):
    """Returns the hypotheses of each source, sorted by descending score."""
    results = create_search(model, sources, graph_cache, **settings).find_hypotheses()
    return [sorted(hypotheses, key=lambda hypothesis: -hypothesis.score) for hypotheses in results]


def get_packed_ids(results):
    return [[hypothesis.packed_ids for hypothesis in hypotheses] for hypotheses in results]
