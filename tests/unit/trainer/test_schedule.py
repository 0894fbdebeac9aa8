import pytest

from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.settings import DataSettings
from winsum.trainer.schedule import Schedule
from winsum.trainer.settings import RunSettings
from winsum.trainer.stage_id import StageId


def test_learning_rate_warms_up_and_decays_within_each_stage():
    settings = RunSettings.from_values(
        {"max_steps": 3000, "denoise_steps": 1000, "sequence_steps": 500, "learning_rate": 1}
    )
    corpus = CorpusBuilder(DataSettings()).prepare_corpus()
    schedule = Schedule.from_settings(settings, steps_per_epoch=10, corpus=corpus)
    assert [schedule.locate_step(step) for step in (999, 1000, 2999)] == [
        (StageId.DENOISE, 999),
        (StageId.MAIN, 0),
        (StageId.SEQUENCE, 499),
    ]
    learning_rates = [schedule.get_learning_rate(step, settings.optimizer) for step in (1000, 1099, 1450, 1975, 2499)]
    assert learning_rates == pytest.approx([0.01, 1, 1, 0.5, 0.02])
