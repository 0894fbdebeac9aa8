"""A W&B run that never blocks or aborts training: calls run on a worker thread, and a failure logs one warning."""

import contextlib
import functools
import json
import logging
import os
import queue
import secrets
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from winsum.atomic import PRIVATE_FILE_MODE, write_atomically
from winsum.modeling.explanation import Explanation
from winsum.trainer import layout
from winsum.trainer.settings.tracking import TrackingSettings, resolve_wandb_mode

logger = logging.getLogger(__name__)

DEFAULT_PROJECT = "winsum"
NETWORK_TIMEOUT_SECONDS = 30  # applies to the connection and to the final upload
FINISH_TIMEOUT_SECONDS = 45
FAILED_FINISH_TIMEOUT_SECONDS = 10  # shorter, because the other ranks keep their GPUs until this process exits
MAX_SAMPLE_CHARACTERS = 2000
_MAX_ERROR_CHARACTERS = 300
_WANDB_HEADER_BYTES = 7  # the size of a .wandb transaction log without records

# The metric that holds a row's line number in metrics.jsonl. The step is not unique: two rows can have the same one.
_LINE_NUMBER_KEY = "metrics_line"
# The keys of wandb.json.
_RUN_ID_KEY = "id"
_PERSISTED_ROW_COUNT_KEY = "safe_lines"

_SAMPLE_COLUMNS = ["step", "text", "reference", "summary", "flags", "kind"]
_OPENING_COLUMNS = ["opening", "share", "references"]
# Collecting system metadata is slow and can query a cloud metadata server. Online runs leave these settings unset,
# because even False would override the user's environment variables.
_OFFLINE_SETTINGS = dict.fromkeys(("silent", "x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True)

RunStatus = Literal["finished", "stopped", "failed"]
HeatMapRenderer = Callable[[Sequence[Explanation]], str]


class Sample(NamedTuple):
    kind: str  # the selection criterion: "first" or "least confident"
    explanation: Explanation
    reference: str


class WandbRun:
    """Uploads can fail, so each start first resends the rows of `history` that W&B has not persisted.

    The persisted row count comes from the server when online, and from `wandb.json` (with the run ID) when offline.
    """

    def __init__(
        self,
        settings: TrackingSettings,
        output_directory: Path,
        config: dict[str, Any],
        history: list[dict[str, Any]],
    ) -> None:
        self._settings = settings
        self._output_directory = output_directory.resolve()
        self._wandb_directory = self._output_directory / layout.WANDB_DIRECTORY
        self._state_file = self._output_directory / layout.WANDB_STATE_FILE
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._process_tasks, name="wandb", daemon=True)
        self._run: Any = None
        self._is_disabled = False
        # W&B stages tables in WANDB_DATA_DIR until they are synced, and copies uploaded ones to WANDB_CACHE_DIR, so
        # both must be inside the run's owner-only W&B directory.
        defaults = {
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_DATA_DIR": str(self._wandb_directory / "data"),
            "WANDB_CACHE_DIR": str(self._wandb_directory / "cache"),
        }
        self._added_environment = {name: value for name, value in defaults.items() if name not in os.environ}
        os.environ.update(self._added_environment)
        try:
            import wandb  # on the calling thread: concurrent imports can expose partially initialized modules

            self._wandb: Any = wandb
        except Exception as error:
            self._disable_after_error(error)
        self._submit_task(self._start_run, dict(os.environ), config, history)
        self._worker.start()

    def log_row(self, row: dict[str, Any]) -> None:
        self._submit_task(self._send_row, row)

    def log_samples(
        self, step: int, samples: list[Sample], openings: list[dict[str, Any]], render_heat_maps: HeatMapRenderer
    ) -> None:
        self._submit_task(self._send_samples, step, samples, openings, render_heat_maps)

    def finish_run(self, summary: dict[str, Any], status: RunStatus) -> None:
        """Waits for the queued tasks, up to a timeout, and restores the environment variables."""
        self._submit_task(self._close_run, summary, status)
        self._tasks.put(None)
        timeout = FAILED_FINISH_TIMEOUT_SECONDS if status == "failed" else FINISH_TIMEOUT_SECONDS
        self._worker.join(timeout)
        if self._worker.is_alive():
            self._disable_after_error(TimeoutError(f"no response within the timeout of {timeout} s"))
        for name in self._added_environment:
            os.environ.pop(name, None)

    def _submit_task(self, task: Callable[..., None], *arguments: Any) -> None:
        if not self._is_disabled:
            self._tasks.put(functools.partial(task, *arguments))

    def _process_tasks(self) -> None:
        while not self._is_disabled and (task := self._tasks.get()):
            try:
                task()
            except Exception as error:  # W&B's exceptions have no common base class
                self._disable_after_error(error)

    def _disable_after_error(self, error: Exception) -> None:
        if not self._is_disabled:
            self._is_disabled = True
            _log_warning("W&B failed; further metrics are written only to metrics.jsonl", error)
            threading.Thread(target=_terminate_service_at_exit, name="wandb-cleanup", daemon=False).start()

    def _load_state(self) -> tuple[str, int]:
        """Returns the run ID and its persisted row count, which is 0 if WANDB_RUN_ID names another run."""
        state: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            state |= json.loads(self._state_file.read_bytes())
        run_id = os.environ.get("WANDB_RUN_ID") or state.get(_RUN_ID_KEY) or secrets.token_hex(4)
        return run_id, state.get(_PERSISTED_ROW_COUNT_KEY, 0) if run_id == state.get(_RUN_ID_KEY) else 0

    def _save_state(self) -> None:
        state = {_RUN_ID_KEY: self._run_id, _PERSISTED_ROW_COUNT_KEY: self._row_count}
        write_atomically(self._state_file, json.dumps(state).encode())

    def _start_run(self, environment: dict[str, str], config: dict[str, Any], history: list[dict[str, Any]]) -> None:
        # Unlike wandb.setup, this starts no service. It reads the files that `wandb offline` writes.
        stored_settings = self._wandb.sdk.wandb_setup.singleton().settings.read_system_settings().all()
        mode = resolve_wandb_mode(self._settings, environment, stored_settings.get("mode", ""))
        if mode == "disabled":
            self._is_disabled = True
            return
        self._wandb_directory.mkdir(exist_ok=True)
        self._wandb_directory.chmod(0o700)  # W&B writes the sample texts with the umask's permissions
        self._run_id, persisted_row_count = self._load_state()
        self._row_count = min(persisted_row_count, len(history))
        self._save_state()
        self._remove_empty_segments()
        if mode == "online":
            try:
                self._run = self._init_online_run(config)
            except Exception as error:
                _log_warning(f"W&B is unavailable; logging offline to {self._wandb_directory}", error)
            else:
                self._row_count = min(self._run.summary.get(_LINE_NUMBER_KEY, 0), len(history))
                self._save_state()
                if not self._settings.allows_text_upload:
                    logger.info("W&B receives metrics but no sample texts; pass --wandb-mode online to upload them")
        self._run = self._run or self._init_run(config, mode="offline", **_OFFLINE_SETTINGS)
        # W&B drops rows whose built-in step decreases, as it can after a resume, so `step` is an ordinary metric.
        self._run.define_metric("*", step_metric="step")
        self._run.define_metric(_LINE_NUMBER_KEY, hidden=True)
        for row in history[self._row_count :]:
            self._send_row(row)

    def _remove_empty_segments(self) -> None:
        """A process killed at startup leaves a transaction log without records, which aborts `wandb sync`."""
        for transaction_log in self._wandb_directory.glob("*run-*/*.wandb"):
            if transaction_log.stat().st_size <= _WANDB_HEADER_BYTES:
                shutil.rmtree(transaction_log.parent)

    def _init_online_run(self, config: dict[str, Any]) -> Any:
        session = self._wandb.setup()
        # wandb.init prompts for a missing API key, and wandb.login ignores the key if WANDB_MODE is set or another
        # run is active.
        if not self._wandb.sdk.lib.wbauth.authenticate_session(
            host=session.settings.base_url, source="winsum", prompt=False
        ):
            raise PermissionError("no API key; run `wandb login` or set WANDB_API_KEY")
        try:
            return self._init_run(config, mode="online")
        except Exception:
            # Release the run ID for the offline fallback. wandb.teardown would also finish the caller's active run.
            if getattr(self._wandb.run, "id", None) != self._run_id:
                session.ensure_service().inform_finish(self._run_id)
            raise

    def _init_run(self, config: dict[str, Any], **client_settings: Any) -> Any:
        settings = self._settings
        return self._wandb.init(
            id=self._run_id,
            resume="allow",  # also offline; otherwise `wandb sync` overwrites each segment's rows with the next one's
            dir=self._output_directory,
            project=settings.wandb_project or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            entity=settings.wandb_entity,
            name=settings.wandb_name or os.environ.get("WANDB_NAME") or self._output_directory.name,
            config=config,
            allow_val_change=True,  # a resumed run can change max_steps or epochs
            reinit="create_new",  # the caller, such as a notebook, may have an active run
            settings=self._wandb.Settings(
                console="off",
                quiet=True,
                init_timeout=NETWORK_TIMEOUT_SECONDS,
                finish_timeout=NETWORK_TIMEOUT_SECONDS,
                finish_timeout_raises=True,
                x_save_requirements=False,
                **client_settings,
            ),
        )

    def _send_row(self, row: dict[str, Any]) -> None:
        self._row_count += 1
        self._run.log(row | {_LINE_NUMBER_KEY: self._row_count})

    def _send_samples(
        self, step: int, samples: list[Sample], openings: list[dict[str, Any]], render_heat_maps: HeatMapRenderer
    ) -> None:
        if not (self._run.offline or self._settings.allows_text_upload):
            return
        sample_rows = []
        for kind, explanation, reference in samples:
            text = explanation.text[:MAX_SAMPLE_CHARACTERS]
            sample_rows.append([step, text, reference, explanation.summary, ", ".join(explanation.flags), kind])
        opening_rows = [[opening[column] for column in _OPENING_COLUMNS] for opening in openings]
        heat_maps = render_heat_maps([explanation for _, explanation, _ in samples])
        media = {
            "samples": self._wandb.Table(columns=_SAMPLE_COLUMNS, data=sample_rows),
            "openings": self._wandb.Table(columns=_OPENING_COLUMNS, data=opening_rows),
            "attention": self._wandb.Html(heat_maps, inject=False, data_is_not_path=True),
        }
        try:
            self._run.log({"step": step} | media)
        except Exception as error:  # logging a table is a synchronous request; an outage must not disable scalars
            _log_warning(f"W&B upload of the samples failed at step {step:,}", error)

    def _close_run(self, summary: dict[str, Any], status: RunStatus) -> None:
        self._run.summary.update(summary)
        if status == "stopped":
            self._run.mark_preempting()  # takes effect only with a nonzero exit_code
        self._run.finish(exit_code=int(status != "finished"))
        if self._run.offline:  # online, finish() returns normally even if the server rejected the rows
            self._save_state()
        for path in self._wandb_directory.rglob("*"):  # a copy of a run's subdirectory must be private too
            if path.is_file() and not path.is_symlink():
                with contextlib.suppress(FileNotFoundError):  # W&B's service may still delete staged files
                    path.chmod(PRIVATE_FILE_MODE)


def _terminate_service_at_exit() -> None:
    """Kills wandb-core before W&B's atexit hook, which hangs on an unresponsive service and crashes if it exited.

    Runs on a non-daemon thread, which the interpreter joins before it calls any atexit hook. An atexit hook would be
    too late: `teardown` unregisters W&B's hook, and Python 3.14 ignores that once the hooks have started.
    """
    threading.main_thread().join()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("wandb-core"):
                child.kill()
    with contextlib.suppress(Exception, SystemExit):  # teardown raises SystemExit with the killed service's exit code
        sys.modules["wandb"].teardown()


def _log_warning(message: str, error: Exception) -> None:
    reason = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS] or type(error).__name__
    logger.warning("%s: %s", message, reason)
