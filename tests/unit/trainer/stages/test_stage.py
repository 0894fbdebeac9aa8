import threading
from types import SimpleNamespace

import torch

from winsum.data_tools.batching.sampler import BucketBatchSampler
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.settings import DataSettings
from winsum.trainer.settings import RunSettings
from winsum.trainer.stages.main import MainStage


def test_rank_prefetches_only_its_shard_on_background_thread():
    calls = []
    call_signal = threading.Semaphore(0)

    class RecordingStage(MainStage):
        def create_pairs(self, example_indices, *arguments):
            calls.append((example_indices.tolist(), threading.current_thread()))
            call_signal.release()
            return super().create_pairs(example_indices, *arguments)

    corpus = CorpusBuilder(DataSettings()).prepare_corpus()
    sampler = BucketBatchSampler(corpus.sources.lengths, corpus.summaries.lengths, 0, 256)
    distributed = SimpleNamespace(world_size=64, device=torch.device("cpu"), get_shard=lambda items: items[3::64])
    stage = RecordingStage(corpus, sampler, RunSettings.from_values({}), distributed)
    stage.prefetcher(0)
    assert all(call_signal.acquire(timeout=60) for _ in range(2))
    stage.prefetcher.close()
    assert [indices for indices, _ in calls] == [sampler[step][3::64].tolist() for step in (0, 1)]
    assert threading.current_thread() not in {thread for _, thread in calls}
