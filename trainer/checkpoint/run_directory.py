"""The output directory of a run, and the lock that gives one job exclusive access to it."""

import json
from pathlib import Path
from typing import Any

import yaml

from winsum.atomic import SHARED_FILE_MODE, write_atomically
from winsum.errors import InputError
from winsum.locking import ExclusiveLock, LockHeldError
from winsum.modeling.serialization.model_directory import RUN_MODEL_DIRECTORY
from winsum.trainer import layout
from winsum.trainer.checkpoint.schema import Checkpoint
from winsum.trainer.checkpoint.store import CheckpointStore


class RunDirectory:
    def __init__(self, path: Path, keep_checkpoints: int) -> None:
        self.path = path
        self.model_directory = path / RUN_MODEL_DIRECTORY
        self.config_file = path / layout.CONFIG_FILE
        self.metrics_file = path / layout.METRICS_FILE
        self.report_file = path / layout.REPORT_FILE
        self.report_page_file = path / layout.REPORT_PAGE_FILE
        self.checkpoints = CheckpointStore(path / layout.CHECKPOINT_DIRECTORY, keep_checkpoints)
        self._lock = ExclusiveLock(path / layout.LOCK_FILE, blocking=False)

    def acquire_lock(self) -> None:
        """Creates the directory, and locks it until `release_lock` or process exit."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--output-dir {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except LockHeldError:
            raise InputError(
                f"another job is writing to {self.path}; wait for it or use another --output-dir"
            ) from None

    def release_lock(self) -> None:
        self._lock.release()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._lock.raise_if_lost()
        self.checkpoints.save_checkpoint(checkpoint.metadata.state.step, checkpoint)

    def find_resume_checkpoint(self) -> Path | None:
        """Returns None for a new run. Raises `InputError` if a new run would overwrite existing outputs."""
        if checkpoint_path := self.checkpoints.find_latest_valid():
            return checkpoint_path
        protected_paths = [self.model_directory, self.report_file, self.report_page_file]
        if not self.config_file.exists():  # otherwise the metrics are from a run that ended before its first checkpoint
            protected_paths.append(self.metrics_file)
        for path in protected_paths:
            if path.exists():
                raise InputError(f"{path} exists, with no checkpoint to resume from; use another --output-dir")
        return None

    def read_report(self) -> dict[str, Any] | None:
        """Returns None unless the run has finished."""
        try:
            return json.loads(self.report_file.read_bytes()) if self.report_file.exists() else None
        except ValueError:
            raise InputError(f"{self.report_file} is corrupt; delete it, and the same command regenerates it") from None

    def mark_started(self, resolved_config: dict[str, Any]) -> None:
        """Writes `resolved_config`, and deletes the report, whose presence marks a finished run."""
        content = yaml.safe_dump(resolved_config, sort_keys=False, allow_unicode=True)
        write_atomically(self.config_file, content.encode(), SHARED_FILE_MODE)
        self.report_file.unlink(missing_ok=True)
