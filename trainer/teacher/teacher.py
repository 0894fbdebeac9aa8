"""A local or remote teacher behind the response cache, so that each distinct text is requested once."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

from winsum.data_tools.formats.table import iter_chunks
from winsum.errors import InputError
from winsum.progress import create_progress_bar
from winsum.trainer.distributed.chunked_work import run_on_all_ranks
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher import schema
from winsum.trainer.teacher.prompts import Pair, Prompt
from winsum.trainer.teacher.replies import parse_completion
from winsum.trainer.teacher.response_cache import ResponseCache, compute_cache_key, find_related_directories
from winsum.trainer.teacher.restoration import restore_characters
from winsum.trainer.teacher.schema import (
    BLANK_TEXT,
    EMPTY,
    FINE_TUNED_PREFIX,
    REFUSED,
    TRUNCATED,
    Reply,
    TimedReply,
)

LABEL_CHUNK_ROWS = 1024  # large enough for length bucketing
# Consecutive replies without a summary that end the job. A local teacher receives the longest texts of a chunk first,
# which are truncated most often.
_MAX_UNUSABLE_ENDPOINT_REPLIES = 16
_MAX_UNUSABLE_LOCAL_REPLIES = 256
_MARKDOWN_PREFIXES = ("- ", "* ", "# ", "**")


class Teacher:
    """Construction is collective. `directory` stores the response cache and, if fine-tuned on `pairs`, the weights."""

    def __init__(
        self,
        settings: TeacherSettings,
        pairs: Sequence[Pair],
        directory: Path,
        distributed: DistributedContext,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.settings = settings
        self.fine_tuning_steps = 0
        self._device = distributed.device
        self._distributed = distributed
        self._check_stop = check_stop
        self._unusable_counts = Counter[str | None]()  # by error, since the last new summary
        self._has_summary = False
        self._pretrained: Any = None
        if not settings.teacher_url:
            from winsum.trainer.teacher.pretrained import PretrainedTeacher

            self._pretrained = PretrainedTeacher(str(settings.teacher))
        is_chat = not self._pretrained or self._pretrained.is_chat
        if is_chat and settings.teacher_steps:
            raise InputError(
                f"--teacher-steps {settings.teacher_steps} requires a sequence-to-sequence teacher; "
                f"{settings.teacher} is a chat model, which gets few-shot examples instead"
            )
        self.prompt = Prompt.from_settings(settings, pairs, is_chat)
        self._is_chat = is_chat
        self._keep_markdown = any(
            summary.startswith(_MARKDOWN_PREFIXES) for _, summary in self.prompt.few_shot_examples
        )
        key_prefix = ""
        if pretrained := self._pretrained:
            self.prompt = pretrained.adapt_prompt(self.prompt, settings)
            key_prefix = schema.CONFIGURED_DECODING_PREFIX if pretrained.needs_configured_decoding else ""
        fine_tuning_pairs = [] if is_chat or settings.teacher_steps == 0 else pairs
        self.cache_directory = directory / compute_cache_key(settings, self.prompt, fine_tuning_pairs)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        self.cache_directory.mkdir(exist_ok=True)
        related_directories = find_related_directories(self.cache_directory, settings, self.prompt, fine_tuning_pairs)
        if fine_tuning_pairs:
            self._load_fine_tuned_model(fine_tuning_pairs, [self.cache_directory, *related_directories.values()])
        self._cache = ResponseCache(self.cache_directory, key_prefix)
        for max_tokens, related_directory in related_directories.items():
            self._cache.load_directory(related_directory, skip_truncated=max_tokens < self.prompt.max_tokens)

    def label_inputs(self, inputs: Sequence[str]) -> list[TimedReply]:
        """Returns one reply per result of `build_input`, in order. Only cache misses reach the backend.

        The cache stores completions and they are parsed on each read, so a parser fix applies to cached replies too.
        """
        replies: dict[str, TimedReply] = {}
        missing_inputs = []
        for teacher_input in dict.fromkeys(inputs):
            if not teacher_input:
                replies[teacher_input] = TimedReply(Reply("", BLANK_TEXT), 0.0)
            elif cached := self._cache.get_reply(teacher_input):
                replies[teacher_input] = cached._replace(reply=self._parse_reply(teacher_input, cached.reply))
            else:
                missing_inputs.append(teacher_input)
        if missing_inputs:
            self._check_stop()
            backend = self._backend  # loaded before last_reply_time is read, to exclude the load time
            last_reply_time = time.perf_counter()

            def store_reply(teacher_input: str, reply: Reply) -> None:
                nonlocal last_reply_time
                now = time.perf_counter()
                elapsed_seconds = now - last_reply_time
                last_reply_time = now
                self._cache.add_reply(teacher_input, TimedReply(reply, elapsed_seconds))
                replies[teacher_input] = TimedReply(self._parse_reply(teacher_input, reply), elapsed_seconds)
                self._count_unusable_reply(replies[teacher_input].reply)

            backend.generate_replies(missing_inputs, store_reply)
            self._cache.sync_file()
        return [replies[teacher_input] for teacher_input in inputs]

    def label_shard(self, inputs: Iterable[str], input_count: int | None) -> None:
        """Collective. Fills the main rank's cache for `inputs`; does nothing with a world size of 1.

        Inputs are sharded by hash, so all occurrences of one input go to the same rank.
        """
        distributed = self._distributed
        if distributed.world_size == 1:
            return

        def label_local_inputs() -> None:
            with create_progress_bar("Labelling", input_count, "rows", not distributed.is_main) as progress_bar:

                def is_local(teacher_input: str) -> bool:
                    progress_bar.update()
                    return xxhash.xxh3_64_intdigest(teacher_input.encode()) % distributed.world_size == distributed.rank

                for chunk in iter_chunks(filter(is_local, inputs), len, LABEL_CHUNK_ROWS):
                    self.label_inputs(chunk)

        run_on_all_ranks(label_local_inputs, distributed)
        updates = distributed.all_gather(self._cache.export_updates())
        if distributed.is_main:
            self._cache.import_updates(updates[1:])

    def create_no_summary_error(self, error_counts: Counter[str | None]) -> InputError:
        hint = "check --teacher and --teacher-prompt"
        if error_counts[TRUNCATED] or error_counts[EMPTY]:
            hint = f"raise --teacher-max-tokens from {self.prompt.max_tokens} (it includes reasoning), or {hint}"
        return InputError(
            f"--teacher {self.settings.teacher} generated no valid summary for {error_counts.total():,} consecutive "
            f"texts{format_error_counts(error_counts)}; {hint}. Completed labels are saved; rerun the command to resume"
        )

    def close(self) -> None:
        self._cache.close()

    def _parse_reply(self, teacher_input: str, reply: Reply) -> Reply:
        if reply.error:
            return reply
        if self._is_chat:
            reply = parse_completion(reply.summary, teacher_input, self._keep_markdown)
        else:
            reply = Reply(summary) if (summary := reply.summary.strip()) else Reply("", EMPTY)
        if self._pretrained and reply.summary:
            unknown_characters = self._pretrained.find_unknown_characters(teacher_input)
            reply = restore_characters(reply.summary, teacher_input, unknown_characters)
        self._has_summary |= not reply.error
        return reply

    def _count_unusable_reply(self, reply: Reply) -> None:
        """Raises InputError after too many consecutive replies that were generated but have no summary."""
        if not reply.error:
            self._unusable_counts.clear()
        elif reply.error in (TRUNCATED, EMPTY) or (reply.error == REFUSED and not self._has_summary):
            self._unusable_counts[reply.error] += 1
            limit = _MAX_UNUSABLE_LOCAL_REPLIES if self._pretrained else _MAX_UNUSABLE_ENDPOINT_REPLIES
            if self._unusable_counts.total() >= limit:
                raise self.create_no_summary_error(self._unusable_counts)

    def _load_fine_tuned_model(self, pairs: Sequence[Pair], directories: Sequence[Path]) -> None:
        """Fine-tunes on the main rank unless one of `directories` has the weights, then loads them on every rank."""
        from winsum.trainer.teacher.fine_tuning import compute_default_steps, fine_tune_teacher
        from winsum.trainer.teacher.pretrained import PretrainedTeacher

        distributed = self._distributed

        def find_or_create_weights() -> Path | None:
            for directory in directories:
                if existing_directory := next(directory.glob(f"{FINE_TUNED_PREFIX}*"), None):
                    return existing_directory
            step_count = self.settings.teacher_steps or compute_default_steps(
                self._pretrained, self.prompt, pairs, self._device
            )
            if not step_count:
                return None
            distributed.log_on_main(f"Fine-tuning {self.settings.teacher} for {step_count:,} steps")
            output_directory = self.cache_directory / f"{FINE_TUNED_PREFIX}{step_count}"
            with torch.enable_grad():
                fine_tune_teacher(
                    self._pretrained, self.prompt, pairs, step_count, self._device, output_directory, self._check_stop
                )
            return output_directory

        if model_directory := distributed.run_on_main(find_or_create_weights):
            self._pretrained = PretrainedTeacher(str(model_directory))
            self.fine_tuning_steps = int(model_directory.name.removeprefix(FINE_TUNED_PREFIX))

    @functools.cached_property
    def _backend(self) -> Any:
        """Created lazily, so that only a rank with a cache miss loads the model."""
        if self._pretrained:
            from winsum.trainer.teacher.local import LocalBackend

            return LocalBackend(
                self._pretrained, self.prompt, self._device, self.fine_tuning_steps > 0, self._check_stop
            )
        from winsum.trainer.teacher.endpoint import EndpointBackend

        return EndpointBackend(self.settings, self.prompt, self._check_stop)


def format_error_counts(error_counts: Counter[str | None]) -> str:
    """Returns a suffix such as "; skipped: 2 refused, 1 truncated", or "" if there is no error."""
    descriptions = [
        f"{count:,} {'truncated' if error == TRUNCATED else error}" for error, count in error_counts.items() if error
    ]
    return f"; skipped: {', '.join(descriptions)}" if descriptions else ""
