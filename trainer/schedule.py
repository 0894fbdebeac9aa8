"""The step count of each stage, and the learning rate schedule (linear warmup, constant, linear decay)."""

import math
import sys
from dataclasses import dataclass

from winsum.data_tools.corpus.prepared import Corpus
from winsum.trainer.defaults import compute_batch_scale
from winsum.trainer.settings import OptimizerSettings, RunSettings
from winsum.trainer.stage_id import StageId

_SEQUENCE_LEARNING_RATE_FACTOR = 1 / 4  # relative to the main stage
_MIN_LEARNING_RATE_FACTOR = 0.02  # relative to the stage's peak
_MIN_MAIN_STEPS = 300
_DENOISE_EXAMPLE_LIMIT = 10_000  # on larger corpora, denoising lowers the loss but does not raise ROUGE
_UNLABELLED_TEXTS_PER_DENOISE_STEP = 8

type StageSteps = tuple[int, int, int]  # indexed by StageId


@dataclass(frozen=True)
class Schedule:
    stage_steps: StageSteps

    @classmethod
    def from_settings(cls, settings: RunSettings, steps_per_epoch: int, corpus: Corpus) -> "Schedule":
        """The default epoch count decreases with the corpus size. Default denoise and sequence steps are capped."""
        requested = settings.schedule
        if requested.max_steps:
            denoise_steps = requested.denoise_steps or 0
            sequence_steps = requested.sequence_steps or 0
            main_steps = math.ceil(requested.epochs * steps_per_epoch) if requested.epochs else requested.max_steps
            main_steps = min(main_steps, requested.max_steps - denoise_steps - sequence_steps)
            return cls((denoise_steps, main_steps, sequence_steps))

        has_sentences = corpus.lexicon.has_sentence_summaries
        batch_scale = compute_batch_scale(settings, corpus)
        base_steps_per_epoch = steps_per_epoch * batch_scale
        base_epochs = max(
            3, (6 if has_sentences else 4) * (400 / base_steps_per_epoch) ** 0.5, _MIN_MAIN_STEPS / base_steps_per_epoch
        )
        epochs = requested.epochs or batch_scale ** (1 / 3) * base_epochs  # fewer steps per epoch need more epochs
        main_steps = math.ceil(epochs * steps_per_epoch)
        denoise_steps = 0
        if len(corpus.sources) < _DENOISE_EXAMPLE_LIMIT and not settings.start.init_from:
            unlabelled_steps = int(len(corpus.unlabelled) / (_UNLABELLED_TEXTS_PER_DENOISE_STEP * batch_scale))
            denoise_steps = max(min(main_steps, 500), min(unlabelled_steps, 4000))
        # Sampling sentence-length summaries costs many times as much as sampling titles.
        sequence_steps = 0 if has_sentences else min(main_steps // 8, 1000)
        return cls(
            (
                denoise_steps if requested.denoise_steps is None else requested.denoise_steps,
                main_steps,
                sequence_steps if requested.sequence_steps is None else requested.sequence_steps,
            )
        )

    @property
    def total_steps(self) -> int:
        return sum(self.stage_steps)

    def adjust_for_resume(
        self, previous: "Schedule", step: int, main_step_offset: int, max_steps: int | None
    ) -> "Schedule":
        """Returns this schedule for a run that resumes at `step` of `previous`, capped at `max_steps`.

        A completed denoise stage keeps its length. `main_step_offset` is added to the main stage (see `TrainerState`).
        """
        denoise_steps, main_steps, sequence_steps = self.stage_steps
        previous_denoise_steps = previous.stage_steps[StageId.DENOISE]
        denoise_steps = previous_denoise_steps if step >= previous_denoise_steps else max(denoise_steps, step)
        max_main_steps = (max_steps or sys.maxsize) - denoise_steps - sequence_steps
        return Schedule((denoise_steps, max(0, min(main_steps + main_step_offset, max_main_steps)), sequence_steps))

    def scale_steps(self, fraction: float, current: "Schedule", step: int) -> "Schedule":
        """Scales each stage by `fraction`. Steps of `current` up to and including `step` keep their stage."""
        stage_id, stage_step = current.locate_step(step)
        steps = [round(fraction * step_count) for step_count in self.stage_steps]
        steps[StageId.MAIN] = max(1, steps[StageId.MAIN])
        steps[:stage_id] = current.stage_steps[:stage_id]
        steps[stage_id] = max(steps[stage_id], stage_step + 1)
        return Schedule((steps[0], steps[1], steps[2]))

    def truncate_main_stage(self, end_step: int) -> "Schedule":
        denoise_steps, _, sequence_steps = self.stage_steps
        return Schedule((denoise_steps, max(0, end_step - denoise_steps), sequence_steps))

    def locate_step(self, step: int) -> tuple[StageId, int]:
        """Returns the stage of the zero-based global `step`, and the zero-based step within that stage."""
        stage_step = step
        for stage_id in StageId:
            if stage_step < self.stage_steps[stage_id]:
                return stage_id, stage_step
            stage_step -= self.stage_steps[stage_id]
        raise IndexError(f"step {step} is out of range for total_steps {self.total_steps}")

    def get_learning_rate(self, step: int, settings: OptimizerSettings) -> float:
        stage_id, stage_step = self.locate_step(step)
        step_count = self.stage_steps[stage_id]
        warmup_factor = (stage_step + 1) / max(1, min(settings.warmup_steps, step_count // 5))
        decay_factor = (step_count - stage_step) / (step_count * settings.decay_share) if settings.decay_share else 1.0
        peak = settings.learning_rate * (_SEQUENCE_LEARNING_RATE_FACTOR if stage_id == StageId.SEQUENCE else 1)
        return peak * min(warmup_factor, 1.0, max(decay_factor, _MIN_LEARNING_RATE_FACTOR))
