"""The training loop, shared by single-process, DDP and DeepSpeed runs."""

import copy
import dataclasses
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from winsum.errors import InputError, StopRequestedError
from winsum.modeling.explanation import explain_summaries
from winsum.modeling.serialization.weights import TorchBundle, save_bundle
from winsum.progress import create_progress_bar
from winsum.trainer.checkpoint.run_directory import RunDirectory
from winsum.trainer.checkpoint.schema import TOKENIZER_KEY, Checkpoint, CheckpointMetadata, TensorGroup, TrainerState
from winsum.trainer.distributed.stop_request import StopRequest
from winsum.trainer.engine.engine import Engine
from winsum.trainer.evaluation.error_rates import find_frequent_openings
from winsum.trainer.evaluation.validation import ScoredPrediction, Validator, create_validation_search
from winsum.trainer.report.page import render_heat_maps
from winsum.trainer.schedule import Schedule
from winsum.trainer.settings import RunSettings
from winsum.trainer.stage_id import StageId
from winsum.trainer.stages.stage import Stage
from winsum.trainer.time_estimator import TimeEstimator
from winsum.trainer.tracking.meter import TrainingMeter
from winsum.trainer.tracking.tracker import Tracker
from winsum.trainer.tracking.wandb_run import Sample

MAX_CONSECUTIVE_SKIPS = 20  # exceeds the 12 halvings that take the initial fp16 loss scale to 1
_FIRST_SAMPLE_COUNT = 4
_LOW_CONFIDENCE_SAMPLE_COUNT = 3
_CONSOLE_SAMPLE_COUNT = 2
_GPU_CONTROL_SYNC_INTERVAL = 10  # steps
_TIMING_WARMUP_STEPS = 4  # the first steps are slower, and would bias the time budget


@dataclass
class Trainer:
    settings: RunSettings
    engine: Engine
    bundle: TorchBundle  # its model is `engine.ema_model`
    stages: dict[StageId, Stage]
    planned_schedule: Schedule
    validator: Validator
    run_directory: RunDirectory
    corpus_key: str
    tracker: Tracker | None  # None except on the main rank
    state: TrainerState
    best_weights: dict[str, Tensor]  # empty before the first validation
    is_validation_pending: bool = False  # a stop request interrupted the validation of `state.step`

    def __post_init__(self) -> None:
        self.distributed = self.engine.distributed
        self._meter = TrainingMeter(self.distributed)
        self._on_cpu = self.distributed.device.type == "cpu"
        self._last_save_time = time.monotonic()
        self._active_stage_id: StageId | None = None
        output = self.settings.output
        validated_steps = sum(self.planned_schedule.stage_steps[StageId.MAIN :])
        self._eval_every = output.eval_every or min(max(validated_steps // 10, 100), 5000)
        main_stage = self.stages[StageId.MAIN]
        corpus = main_stage.corpus
        self._time_estimator = TimeEstimator(
            examples_per_step=len(corpus.sources) / len(main_stage.sampler),
            validation_row_count=len(self.validator.rows),
            final_row_count=self.validator.count_finalization_rows(output.tune_search)
            + corpus.metadata.row_counts["test"],
            eval_every=self._eval_every,
        )

    @property
    def schedule(self) -> Schedule:
        return self.state.resolve_schedule(self.planned_schedule)

    @property
    def _is_control_sync_step(self) -> bool:
        """Whether the ranks exchange control flags at this step. On a GPU, that stalls the kernel queue."""
        return self._on_cpu or self.state.step % _GPU_CONTROL_SYNC_INTERVAL == 0

    def run_loop(self, stop_request: StopRequest) -> bool:
        """Returns True if the schedule completed, or False after saving a checkpoint for `stop_request`."""
        state = self.state
        output = self.settings.output
        with ExitStack() as stack:
            self._progress_bar = stack.enter_context(
                create_progress_bar(
                    "Training",
                    self.schedule.total_steps,
                    "steps",
                    disable=not self.distributed.is_main,
                    initial=state.step,
                    custom_eta=True,
                )
            )
            for stage in self.stages.values():
                stack.callback(stage.prefetcher.close)
            if self.is_validation_pending and not self._resume_validation(stop_request):
                return False
            while state.step < self.schedule.total_steps:
                stage_id, stage_step = self.schedule.locate_step(state.step)
                step_start_time = time.perf_counter()
                learning_rate = self._run_step(stage_id, stage_step)
                ends_stage = stage_step + 1 == self.schedule.stage_steps[stage_id]
                should_validate = self._is_validation_due(stage_id, stage_step, ends_stage)
                should_stop, is_save_due = self._sync_control_flags(stop_request)
                is_save_step = state.step % (output.save_every or math.inf) == 0
                should_save = should_validate or should_stop or is_save_due or is_save_step
                should_log = ends_stage or should_stop or should_validate or state.step % output.log_every == 0
                if should_log or should_save or self._on_cpu:
                    self._check_skipped_steps()
                if should_log:
                    self._log_training_metrics(stage_id, learning_rate)
                step_end_time = time.perf_counter()
                self._time_estimator.record_step(stage_id, step_end_time - step_start_time)
                if should_validate:
                    self._run_validation(stage_id, stop_request)
                    self._time_estimator.validation_seconds = time.perf_counter() - step_end_time
                self._apply_time_budget()
                self._update_progress_bar()
                if should_save:
                    self._save_checkpoint()
                self._meter.exclude_time(time.perf_counter() - step_end_time)
                if should_stop or self.is_validation_pending:
                    return False
        return True

    def rescore_best_weights(self) -> None:
        """Recomputes `best_selection_score` for a checkpoint whose release used a different formula."""
        model = copy.deepcopy(self.bundle.model)
        model.load_state_dict(self.best_weights)
        metrics, _ = self.validator.validate_model(
            dataclasses.replace(self.bundle, model=model), self.settings.optimizer.feedback
        )
        self.state.best_selection_score = float(self.validator.compute_selection_score(metrics))

    def _run_step(self, stage_id: StageId, stage_step: int) -> float:
        """Returns the step's learning rate."""
        learning_rate = self.schedule.get_learning_rate(self.state.step, self.settings.optimizer)
        stage = self.stages[stage_id]
        if stage_id != self._active_stage_id:
            stage.start_stage(self.engine.model, self.best_weights)
            self._active_stage_id = stage_id
        micro_batches, statistics = stage.prefetcher(self.state.step)
        step_metrics = self.engine.train_step(micro_batches, stage.objective, stage.sampler.token_weight, learning_rate)
        self._meter.record_step(statistics, step_metrics)
        self.engine.update_ema(stage_step)
        self.state.step += 1
        return learning_rate

    def _is_validation_due(self, stage_id: StageId, stage_step: int, ends_stage: bool) -> bool:
        """The sequence stage is validated only at its end, so `best_weights` stay its reference model until then."""
        if stage_id == StageId.MAIN:
            return ends_stage or (stage_step + 1) % self._eval_every == 0
        return stage_id == StageId.SEQUENCE and ends_stage

    def _apply_time_budget(self) -> None:
        """Shortens the schedule to fit `max_minutes`. All ranks use the main rank's estimate."""
        state = self.state
        max_minutes = self.settings.schedule.max_minutes
        if (
            max_minutes
            and _TIMING_WARMUP_STEPS <= state.step < self.schedule.total_steps
            and self._is_control_sync_step
        ):
            budget_seconds = 60 * max_minutes - state.elapsed_seconds - (time.monotonic() - self._last_save_time)
            fitted = self._time_estimator.fit_schedule(self.planned_schedule, self.schedule, state.step, budget_seconds)
            state.budgeted_steps = self.distributed.all_gather(fitted.stage_steps)[0]

    def _update_progress_bar(self) -> None:
        progress_bar = self._progress_bar
        remaining_seconds = self._time_estimator.estimate_remaining_seconds(self.schedule, self.state.step)
        progress_bar.total = self.schedule.total_steps
        progress_bar.set_postfix_str(f"about {progress_bar.format_interval(remaining_seconds)} left", refresh=False)
        progress_bar.update()

    def _sync_control_flags(self, stop_request: StopRequest) -> list[bool]:
        """Returns [should_stop, is_save_due], reduced over the ranks, whose signals and clocks differ."""
        if not self._is_control_sync_step:
            return [False, False]
        is_save_due = time.monotonic() - self._last_save_time > 60 * self.settings.output.save_minutes
        return self.distributed.reduce_any(bool(stop_request), is_save_due)

    def _check_skipped_steps(self) -> None:
        """Synchronizes the GPU."""
        if (skip_count := int(self.engine.counters.consecutive_skip_count)) >= MAX_CONSECUTIVE_SKIPS:
            raise InputError(
                f"the last {skip_count} steps up to step {self.state.step} had non-finite gradients; lower "
                f"--learning-rate ({self.settings.optimizer.learning_rate}) or change --precision"
            )

    def _log_training_metrics(self, stage_id: StageId, learning_rate: float) -> None:
        stage = self.stages[stage_id]
        metrics = self._meter.collect_metrics(stage.metric_names)
        metrics |= {
            "learning_rate": learning_rate,
            "epoch": self.state.step / len(stage.sampler),
            "stage": int(stage_id),
            "loss_scale": float(self.engine.counters.loss_scale),
            "skipped_steps": float(self.engine.counters.skipped_count),
        }
        description = f"{stage_id.name.capitalize()} stage, loss {metrics['loss']:.3f}"
        self._progress_bar.set_description_str(description, refresh=False)
        if self.tracker:
            self.tracker.log_metrics(self.state.step, {f"train/{name}": value for name, value in metrics.items()})

    def _resume_validation(self, stop_request: StopRequest) -> bool:
        """Runs the pending validation and updates its checkpoint. Returns False if it is interrupted again."""
        start_time = time.perf_counter()
        stage_id, _ = self.schedule.locate_step(self.state.step - 1)
        self._run_validation(stage_id, stop_request)
        if self.is_validation_pending:
            return False
        self._time_estimator.validation_seconds = time.perf_counter() - start_time
        self._save_checkpoint()
        self._meter.exclude_time(time.perf_counter() - start_time)
        return True

    def _run_validation(self, stage_id: StageId, stop_request: StopRequest) -> None:
        """Validates the EMA weights, updates `best_weights`, and applies early stopping.

        If `stop_request` interrupts it, only `is_validation_pending` changes.
        """
        state = self.state
        try:
            with stop_request.interrupt_evaluation(self.bundle.model, self.distributed):
                metrics, predictions = self.validator.validate_model(self.bundle, self.settings.optimizer.feedback)
        except StopRequestedError:
            self.is_validation_pending = True
            return
        self.is_validation_pending = False
        selection_score = float(self.validator.compute_selection_score(metrics))
        score_improved = state.best_selection_score is None or selection_score > state.best_selection_score
        loss_improved = state.best_loss is None or metrics["loss"] < state.best_loss
        if score_improved or selection_score == state.best_selection_score:  # a tie selects the later weights
            self.best_weights = {name: weight.clone() for name, weight in self.bundle.model.state_dict().items()}
            state.best_step = state.step
            state.best_selection_score = selection_score
        if loss_improved:
            state.best_loss = float(metrics["loss"])
        if score_improved or loss_improved:
            state.validations_without_improvement = 0
        else:
            state.validations_without_improvement += 1
        if self.tracker:
            self._log_validation(self.tracker, metrics, predictions)
        early_stopping_patience = self.settings.schedule.patience
        if stage_id == StageId.MAIN and 0 < early_stopping_patience <= state.validations_without_improvement:
            state.early_stopping_step = state.step
            self.distributed.log_on_main(
                f"Early stopping of the main stage: no improvement in {state.validations_without_improvement} "
                "validations."
            )

    def _log_validation(self, tracker: Tracker, metrics: dict[str, float], predictions: list[ScoredPrediction]) -> None:
        step = self.state.step
        validator = self.validator
        samples = self._select_samples(metrics["loss"], predictions)
        tracker.log_metrics(
            step,
            {f"validation/{name}": value for name, value in metrics.items()}
            | {f"references/{name}": value for name, value in validator.reference_metrics.items()},
        )
        openings = find_frequent_openings([row.summary for row in predictions], validator.first_references)
        tracker.log_samples(step, samples, openings, render_heat_maps)
        self.distributed.log_on_main(
            f"step {step:,}/{self.schedule.total_steps:,}: validation loss {metrics['loss']:.3f}, "
            f"accuracy {metrics['accuracy']:.1%}, "
            f"ROUGE-1/2/L {metrics['rouge1']:.1f}/{metrics['rouge2']:.1f}/{metrics['rougeL']:.1f}"
        )
        for _, explanation, reference in samples[:_CONSOLE_SAMPLE_COUNT]:
            self.distributed.log_on_main(f"    {explanation.summary[:150]!r}  (reference: {reference[:150]!r})")

    def _select_samples(self, validation_loss: float, predictions: list[ScoredPrediction]) -> list[Sample]:
        """Returns the first validation rows, then the remaining rows with the lowest `mean_log_prob`."""
        indices = range(len(predictions))
        by_confidence = sorted(
            indices[_FIRST_SAMPLE_COUNT:], key=lambda index: predictions[index].mean_log_prob or -math.inf
        )
        selected_indices = [*indices[:_FIRST_SAMPLE_COUNT], *by_confidence[:_LOW_CONFIDENCE_SAMPLE_COUNT]]
        explanations = explain_summaries(
            self.bundle,
            [self.validator.texts[index] for index in selected_indices],
            **dataclasses.asdict(create_validation_search(self.bundle, validation_loss)),
        )
        return [
            Sample(
                "first" if index < _FIRST_SAMPLE_COUNT else "least confident",
                explanation,
                self.validator.first_references[index],
            )
            for index, explanation in zip(selected_indices, explanations, strict=True)
        ]

    def _save_checkpoint(self) -> None:
        state = self.state
        save_time = time.monotonic()
        state.elapsed_seconds += save_time - self._last_save_time
        tensors = self.engine.state_dict() | TensorGroup.BEST_WEIGHTS.add_prefix(self.best_weights)
        tensors[TOKENIZER_KEY] = torch.frombuffer(bytearray(self.bundle.tokenizer.serialized), dtype=torch.uint8)
        metadata = CheckpointMetadata(
            state=state,
            planned_steps=self.planned_schedule.stage_steps,
            corpus_key=self.corpus_key,
            settings=self.settings.to_flat_dict(),
            explicit_names=sorted(self.settings.explicit_names),
            is_validation_pending=self.is_validation_pending,
        )

        def write_files() -> None:
            self.run_directory.save_checkpoint(Checkpoint(metadata, tensors))
            if state.best_step == state.step:
                save_bundle(self.bundle, self.run_directory.model_directory)

        self.distributed.run_on_main(write_files)
        self._last_save_time = save_time
