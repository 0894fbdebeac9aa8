"""A training run end to end: validate the settings, prepare the data, resume, train, evaluate and write the report."""

import contextlib
import copy
import dataclasses
import functools
import json
from typing import Any

import torch

from winsum.atomic import SHARED_FILE_MODE, write_atomically
from winsum.console import write_stdout
from winsum.data_tools.batching.sampler import BucketBatchSampler
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.prepared import Corpus
from winsum.data_tools.corpus.splitting import Example
from winsum.data_tools.corpus.training_hashes import save_training_hashes
from winsum.errors import InputError, StopRequestedError
from winsum.modeling.explanation import explain_summaries
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.ops.dispatch import enable_triton
from winsum.modeling.runtime.cuda_graphs import RECORDERS
from winsum.modeling.runtime.precision import DTYPES, select_precision
from winsum.modeling.serialization.model_directory import MODEL_CARD_FILE
from winsum.modeling.serialization.weights import TorchBundle, save_bundle
from winsum.modeling.startup.backend_check import select_triton_operators
from winsum.modeling.startup.graph_check import create_verified_graph_cache
from winsum.modeling.summarizer import Summarizer
from winsum.trainer import layout
from winsum.trainer.checkpoint.resume import PreviousRun
from winsum.trainer.checkpoint.run_directory import RunDirectory
from winsum.trainer.checkpoint.schema import TensorGroup, TrainerState
from winsum.trainer.defaults import apply_data_defaults
from winsum.trainer.distributed.chunked_work import CHUNKED_WORK_TIMEOUT
from winsum.trainer.distributed.context import TRAINING_TIMEOUT, DistributedContext, set_thread_count
from winsum.trainer.distributed.deepspeed_config import build_deepspeed_config
from winsum.trainer.distributed.launcher import resolve_precision, validate_accumulation, validate_distributed_type
from winsum.trainer.distributed.stop_request import StopRequest
from winsum.trainer.engine.engine import Engine
from winsum.trainer.engine.zero import ZeroEngine
from winsum.trainer.evaluation.default_search import create_default_search
from winsum.trainer.evaluation.scoring import compare_with_teacher, evaluate_model
from winsum.trainer.evaluation.validation import Validator
from winsum.trainer.initialization import inherit_parent_settings, initialize_model
from winsum.trainer.report.model_card import render_model_card
from winsum.trainer.report.page import write_page
from winsum.trainer.report.text import build_warnings, format_report
from winsum.trainer.schedule import Schedule
from winsum.trainer.settings import RunSettings
from winsum.trainer.stage_id import StageId
from winsum.trainer.stages.denoise import DenoiseStage
from winsum.trainer.stages.graph_trial import run_graph_trial
from winsum.trainer.stages.main import MainStage
from winsum.trainer.stages.sequence import PolicyGradientStage
from winsum.trainer.stages.stage import Stage
from winsum.trainer.teacher.labelling import TeacherLabels, label_training_texts
from winsum.trainer.tracking.tracker import Tracker
from winsum.trainer.tracking.wandb_run import RunStatus
from winsum.trainer.trainer import Trainer

_STAGE_TYPES: dict[StageId, type[Stage]] = {
    StageId.DENOISE: DenoiseStage,
    StageId.MAIN: MainStage,
    StageId.SEQUENCE: PolicyGradientStage,
}
_MAX_PREFETCH_PROCESS_COUNT = 6
_PAGE_SAMPLE_COUNT = 12
_CONSOLE_SAMPLE_COUNT = 4


def train(settings: RunSettings) -> dict[str, Any] | None:
    """Returns the final report, or None if a stop request interrupted the run, which can then be resumed."""
    job = _TrainingJob(settings)
    try:
        with job.exit_stack:
            return job.run_job()
    except StopRequestedError:
        job.distributed.log_on_main("Stopped, with the teacher's labels so far saved. The same command resumes.")
        return None
    finally:
        job.run_directory.release_lock()


class _TrainingJob:
    def __init__(self, settings: RunSettings) -> None:
        """Performs all validation that needs no writes to the run directory."""
        self.settings, self.parent = inherit_parent_settings(settings)
        requested_precision = resolve_precision(settings)
        validate_accumulation(settings)
        validate_distributed_type()
        self.distributed = DistributedContext(TRAINING_TIMEOUT, require_allocated_gpus=True)
        device = self.distributed.device
        set_thread_count(settings.hardware.threads)
        self.precision = select_precision(requested_precision, device)
        self.deepspeed_config = build_deepspeed_config(settings, self.precision, self.distributed.world_size)
        if settings.hardware.cuda_graphs and device.type not in RECORDERS:
            raise InputError(f"--cuda-graphs requires a GPU, but the device is {device}")
        with self.distributed.extend_timeout(CHUNKED_WORK_TIMEOUT):  # may download and hash the data
            if self.parent:
                self.builder = CorpusBuilder(settings.data, self.parent.tokenizer, self.parent.fields or None)
            else:
                self.builder = CorpusBuilder(settings.data)
        self.teacher_labels: TeacherLabels | None = None
        self.exit_stack = contextlib.ExitStack()
        self.run_directory = RunDirectory(settings.output_directory, settings.output.keep_checkpoints)

    def run_job(self) -> dict[str, Any] | None:
        distributed = self.distributed
        run_directory = self.run_directory
        distributed.run_on_main(run_directory.acquire_lock)
        checkpoint_path = distributed.run_on_main(run_directory.find_resume_checkpoint)
        distributed.log_on_main(self.builder.describe_sources())
        if self.settings.teacher.teacher:
            self._label_texts(has_checkpoint=bool(checkpoint_path))
        previous_run = None
        if checkpoint_path:
            report = distributed.run_on_main(run_directory.read_report)
            previous_run = PreviousRun(run_directory.path, checkpoint_path, report)
        with distributed.extend_timeout(CHUNKED_WORK_TIMEOUT):  # one rank prepares the data
            corpus = self._prepare_corpus_and_settings(previous_run)
        settings = self.settings
        sampler = BucketBatchSampler(
            corpus.sources.lengths,
            corpus.summaries.lengths,
            settings.schedule.seed,
            settings.optimizer.batch_size,
            settings.optimizer.batch_tokens,
        )
        schedule = Schedule.from_settings(settings, len(sampler), corpus)
        state = TrainerState()
        if previous_run:
            if not (resume_plan := previous_run.plan_resume(settings, schedule)):
                distributed.log_on_main(
                    f"{run_directory.path} has already finished; increase --epochs or --max-steps to continue training."
                )
                return previous_run.report
            schedule, state = resume_plan
        distributed.log_on_main(corpus.describe_contents())

        trainer = self._create_trainer(corpus, sampler, schedule, state, previous_run)
        if previous_run and previous_run.metadata.needs_best_rescoring and trainer.best_weights:
            trainer.rescore_best_weights()
        del previous_run  # frees its copy of the checkpoint tensors
        return self._train_and_evaluate(trainer, corpus)

    def _label_texts(self, has_checkpoint: bool) -> None:
        with StopRequest() as stop_request, self.distributed.extend_timeout(CHUNKED_WORK_TIMEOUT):
            self.teacher_labels = label_training_texts(
                self.settings.teacher,
                self.builder,
                self.run_directory.path / layout.TEACHER_DIRECTORY,
                self.distributed,
                has_checkpoint,
                stop_request.raise_if_requested,
            )
        self.builder = self.builder.with_pseudo_labels(self.teacher_labels)

    def _prepare_corpus_and_settings(self, previous_run: PreviousRun | None) -> Corpus:
        """Returns the corpus, and resolves the data-dependent defaults in `settings` and `deepspeed_config`."""
        distributed = self.distributed
        if previous_run:
            self.settings = previous_run.restore_settings(self.settings)
            corpus = previous_run.restore_corpus(self.builder)
        else:
            corpus = self.builder.prepare_for_new_run()
            gpu_count = distributed.world_size if distributed.device.type == "cuda" else 0
            self.settings = apply_data_defaults(self.settings, corpus, gpu_count)
        self.deepspeed_config = build_deepspeed_config(self.settings, self.precision, distributed.world_size)
        if len(set(distributed.all_gather(self.builder.key))) > 1:
            raise InputError(
                f"the ranks read different data; --data {self.settings.data.data} must be identical on every node"
            )
        return corpus

    def _create_engine(self, corpus: Corpus, schedule: Schedule, previous_run: PreviousRun | None) -> Engine:
        optimizer_settings = self.settings.optimizer
        distributed = self.distributed
        model = initialize_model(self.settings, corpus, self.parent).to(distributed.device)
        model.dtype = DTYPES[self.precision]
        if previous_run:
            model.load_state_dict(TensorGroup.WEIGHTS.select_tensors(previous_run.tensors))
        triton_operator_names = select_triton_operators(
            self.settings.hardware.backend, model, distributed.all_gather, log_selection=distributed.is_main
        )
        self.exit_stack.enter_context(enable_triton(triton_operator_names))
        # A scheduled sampling probability of 0 or 1 makes the trial deterministic.
        trial_loss = TrainingLoss(optimizer_settings.label_smoothing, float(optimizer_settings.feedback > 0))
        graph_cache = create_verified_graph_cache(
            self.settings.hardware.cuda_graphs,
            model,
            functools.partial(run_graph_trial, trial_loss, schedule.stage_steps[StageId.SEQUENCE] > 0),
            triton_operator_names,
            distributed.all_gather,
            log_failure=distributed.is_main,
        )
        arguments = (model, optimizer_settings, distributed, graph_cache)
        engine = ZeroEngine(*arguments, self.deepspeed_config) if self.deepspeed_config else Engine(*arguments)
        if previous_run:
            engine.load_state_dict(previous_run.tensors)
        return engine

    def _create_trainer(
        self,
        corpus: Corpus,
        sampler: BucketBatchSampler,
        schedule: Schedule,
        state: TrainerState,
        previous_run: PreviousRun | None,
    ) -> Trainer:
        settings = self.settings
        distributed = self.distributed
        run_directory = self.run_directory
        engine = self._create_engine(corpus, schedule, previous_run)
        if previous_run:
            distributed.log_on_main(f"Resuming from step {state.step:,}.")
        distributed.log_on_main(self._describe_training(engine, schedule))
        config = settings.to_flat_dict() | {"precision": self.precision, "output_dir": str(run_directory.path)}
        distributed.run_on_main(lambda: run_directory.mark_started(config))
        distributed.run_on_main(
            lambda: save_training_hashes(
                run_directory.path, corpus.sources, corpus.max_source_length, corpus.tokenizer, settings.start.init_from
            )
        )
        tracker = Tracker(settings.tracking, run_directory.path, config, state.step) if distributed.is_main else None
        lexicon = corpus.lexicon.merge_words(self.parent.lexicon) if self.parent else corpus.lexicon
        bundle = TorchBundle(
            engine.ema_model,
            corpus.tokenizer,
            create_default_search(corpus),
            corpus.max_source_length,
            lexicon,
            columns=self.builder.columns,
            fields=self.builder.fields,
        )
        return Trainer(
            settings=settings,
            engine=engine,
            bundle=bundle,
            stages=self._create_stages(corpus, sampler, engine),
            planned_schedule=schedule,
            validator=Validator(corpus, settings.output.eval_rows, distributed),
            run_directory=run_directory,
            corpus_key=self.builder.key,
            tracker=tracker,
            state=state,
            best_weights=TensorGroup.BEST_WEIGHTS.select_tensors(previous_run.tensors) if previous_run else {},
            is_validation_pending=bool(previous_run and previous_run.metadata.is_validation_pending),
        )

    def _create_stages(self, corpus: Corpus, sampler: BucketBatchSampler, engine: Engine) -> dict[StageId, Stage]:
        on_gpu = self.distributed.device.type != "cpu"
        static_shapes = on_gpu or engine.executor.uses_cuda_graphs or self.settings.hardware.backend == "triton"
        # Only the main stage's augmentation takes one host thread longer than the step takes a GPU.
        process_counts = {StageId.MAIN: min(torch.get_num_threads() - 1, _MAX_PREFETCH_PROCESS_COUNT) * on_gpu}
        return {
            stage_id: stage_type(
                corpus,
                copy.copy(sampler),
                self.settings,
                self.distributed,
                static_shapes,
                engine.executor.concurrency,
                process_counts.get(stage_id, 0),
            )
            for stage_id, stage_type in _STAGE_TYPES.items()
        }

    def _describe_training(self, engine: Engine, schedule: Schedule) -> str:
        world_size = self.distributed.world_size
        description = (
            f"Training {engine.model.parameter_count:,} parameters for {schedule.total_steps:,} steps "
            f"in {self.precision} on {world_size} {self.distributed.device.type} rank{'s' if world_size > 1 else ''}"
        )
        if self.deepspeed_config:
            description += f" ZeRO-{self.deepspeed_config['zero_optimization']['stage']}"
        elif world_size > 1:
            description += " DDP"
        return f"{description}, with CUDA graphs" if engine.executor.uses_cuda_graphs else description

    def _train_and_evaluate(self, trainer: Trainer, corpus: Corpus) -> dict[str, Any] | None:
        summary_metrics: dict[str, Any] = {}
        status: RunStatus = "failed"
        try:
            with StopRequest() as stop_request:
                if not trainer.run_loop(stop_request):
                    raise StopRequestedError
                with self.distributed.extend_timeout():
                    report = self._evaluate_best_model(trainer, corpus, stop_request)
            summary_metrics = {f"test/{name}": value for name, value in report["model"].items() if name != "intervals"}
            summary_metrics |= {f"test_references/{name}": value for name, value in report["references"].items()}
            summary_metrics["warnings"] = " ".join(report["warnings"])
            status = "finished"
            return report
        except StopRequestedError:  # the final evaluation needs no save: the last step has a checkpoint
            self.distributed.log_on_main(f"Stopped and saved at step {trainer.state.step:,}. The same command resumes.")
            status = "stopped"
            return None
        finally:
            if trainer.tracker:
                trainer.tracker.finish_run(summary_metrics, status)

    def _evaluate_best_model(self, trainer: Trainer, corpus: Corpus, stop_request: StopRequest) -> dict[str, Any]:
        """Tunes and calibrates the best weights, scores them on the test split, and writes the model and the report."""
        distributed = self.distributed
        test_rows = corpus.read_held_out_rows("test")
        if trainer.best_weights:
            trainer.bundle.model.load_state_dict(trainer.best_weights)
        with stop_request.interrupt_evaluation(trainer.bundle.model, distributed):
            bundle = trainer.validator.finalize_bundle(trainer.bundle, self.settings.output.tune_search)
            report, _ = evaluate_model(Summarizer(bundle), test_rows, bundle.search_settings, distributed)
        report["data"] = corpus.metadata.to_dict()
        report["training"] = {
            "steps": trainer.state.step,
            "best_step": trainer.state.best_step,
            "seconds": round(trainer.state.elapsed_seconds, 1),
            "parameters": bundle.model.parameter_count,
            "precision": self.precision,
            "ranks": distributed.world_size,
            "threads": torch.get_num_threads(),
        }
        if labels := self.teacher_labels:
            with stop_request.interrupt_evaluation(bundle.model, distributed):
                report["teacher"] = distributed.run_on_main(
                    lambda: compare_with_teacher(
                        Summarizer(bundle), labels.metadata, labels.read_test_rows(), test_rows
                    ),
                    CHUNKED_WORK_TIMEOUT,
                )
        report["warnings"] = build_warnings(report)
        distributed.run_on_main(lambda: self._write_outputs(bundle, report, test_rows[:_PAGE_SAMPLE_COUNT]))
        return report

    def _write_outputs(self, bundle: TorchBundle, report: dict[str, Any], sample_rows: list[Example]) -> None:
        run_directory = self.run_directory
        save_bundle(bundle, run_directory.model_directory)
        hyperparameters = dataclasses.asdict(self.settings.model) | dataclasses.asdict(self.settings.optimizer)
        model_card = render_model_card(hyperparameters, report, bundle.fields)
        write_atomically(run_directory.model_directory / MODEL_CARD_FILE, model_card.encode(), SHARED_FILE_MODE)
        explanations = explain_summaries(bundle, [text for text, _ in sample_rows])
        first_references = [references[0] for _, references in sample_rows]
        write_page(run_directory.report_page_file, explanations, first_references, report, run_directory.metrics_file)
        # Written last, since this file marks the run as finished.
        write_atomically(run_directory.report_file, json.dumps(report, indent=2).encode())
        write_stdout("\nSample summaries from the test split:")
        for explanation in explanations[:_CONSOLE_SAMPLE_COUNT]:
            write_stdout(f"  {explanation.text[:300]!r}\n    -> {explanation.summary!r}")
        write_stdout(f"\n{format_report(report)}\n")
        write_stdout(f"Model: {run_directory.model_directory}\nReport: {run_directory.report_page_file}")
