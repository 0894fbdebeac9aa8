from types import SimpleNamespace

import pytest

from winsum.trainer.defaults import apply_data_defaults
from winsum.trainer.schedule import Schedule
from winsum.trainer.settings import RunSettings
from winsum.trainer.stage_id import StageId


def resolve_settings(names, pair_count, gpu_count=0, **overrides):
    """Returns the resolved values of the settings `names`, with "epochs" computed from the schedule."""
    lexicon = SimpleNamespace(has_sentence_summaries=False)
    corpus = SimpleNamespace(sources=range(pair_count), unlabelled=(), lexicon=lexicon)
    settings = apply_data_defaults(RunSettings.from_values(overrides), corpus, gpu_count)
    steps_per_epoch = pair_count // settings.optimizer.batch_size
    main_steps = Schedule.from_settings(settings, steps_per_epoch, corpus).stage_steps[StageId.MAIN]
    values = settings.to_flat_dict() | {"epochs": main_steps / steps_per_epoch}
    return [values[name] for name in names]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [0.003, 100, 4]),
        ({"batch_size": 512}, pytest.approx([0.00849, 283, 8])),
        ({"batch_size": 512, "learning_rate": 0.001, "warmup_steps": 7, "epochs": 2}, [0.001, 7, 2]),
    ],
)
def test_defaults_scale_with_batch_size_unless_overridden(overrides, expected):
    assert resolve_settings(("learning_rate", "warmup_steps", "epochs"), 25_600, **overrides) == expected


@pytest.mark.parametrize(
    ("pair_count", "gpu_count", "overrides", "expected"),
    [
        (5000, 8, {}, [64, 128]),
        (26_000, 8, {}, [128, 128]),
        (570_000, 1, {}, [512, 256]),
        (5_000_000, 8, {}, [4096, 512]),
        (5_000_000, 0, {}, [64, 128]),
        (5_000_000, 8, {"batch_size": 100, "init_from": "a"}, [100, 128]),
    ],
)
def test_batch_size_and_hidden_size_scale_with_corpus_size_and_gpu_count(pair_count, gpu_count, overrides, expected):
    assert resolve_settings(("batch_size", "hidden_size"), pair_count, gpu_count, **overrides) == expected
