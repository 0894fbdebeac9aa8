"""The persistent cache of teacher replies, keyed by text and independent of the input file, row order and rank."""

import os
import secrets
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import msgspec
import xxhash

from winsum.checksum import add_checksum, verify_checksum
from winsum.data_tools.hashing import Verbatim, format_literal
from winsum.trainer.settings.teacher import MAX_REPLY_TOKENS, TeacherSettings
from winsum.trainer.teacher.prompts import Pair, Prompt
from winsum.trainer.teacher.schema import CACHE_FILE_PREFIX, FAILED, REJECTED, TRUNCATED, TimedReply

_MAX_TOKENS_MARKER = "\0"  # format_literal escapes this character, so it cannot occur in the other key fields
_MAX_HASHED_BYTES = 4 << 30  # bounds the search in find_related_directories to about a second
_RECORD_DECODER = msgspec.json.Decoder(tuple[str, TimedReply])

CacheUpdates = tuple[Path | None, list[bytes]]  # a process's log file, and its records that are not in that file


def compute_cache_key(settings: TeacherSettings, prompt: Prompt, fine_tuning_pairs: Sequence[Pair]) -> str:
    """Returns the name of the cache directory: a hash of everything that a reply depends on, except its text.

    `fine_tuning_pairs` is empty if the teacher is not fine-tuned. teacher_url is excluded, because it can change each
    time a server starts. The hashed string is a stored format: changing it orphans cached replies and tuned weights.
    """
    prefix, suffix = _serialize_key(settings, prompt, fine_tuning_pairs)
    return xxhash.xxh3_64_hexdigest(b"%b%d%b" % (prefix, prompt.max_tokens, suffix))


def find_related_directories(
    directory: Path, settings: TeacherSettings, prompt: Prompt, fine_tuning_pairs: Sequence[Pair]
) -> dict[int, Path]:
    """Returns the siblings of the cache `directory` whose keys differ from its key only in max_tokens, by that value.

    A directory's name is the only record of its max_tokens, so this hashes each possible value.
    """
    siblings = {path.name: path for path in directory.parent.iterdir() if path.is_dir() and path != directory}
    if not siblings:
        return {}
    prefix, suffix = _serialize_key(settings, prompt, fine_tuning_pairs)
    max_candidate = min(MAX_REPLY_TOKENS, _MAX_HASHED_BYTES // (len(prefix) + len(suffix)))
    return {
        max_tokens: path
        for max_tokens in range(1, max_candidate + 1)
        if (path := siblings.get(xxhash.xxh3_64_hexdigest(b"%b%d%b" % (prefix, max_tokens, suffix))))
    }


def _serialize_key(settings: TeacherSettings, prompt: Prompt, fine_tuning_pairs: Sequence[Pair]) -> list[bytes]:
    """Returns the hashed bytes before and after the value of max_tokens."""
    serialized_prompt = Verbatim(
        f"Prompt(template={format_literal(prompt.key_template)}, shown={format_literal(prompt.few_shot_examples)}, "
        f"max_tokens={_MAX_TOKENS_MARKER})"
    )
    fine_tuning = (list(fine_tuning_pairs), settings.teacher_steps) if fine_tuning_pairs else False
    key_fields = (settings.teacher, _stat_model_files(settings), serialized_prompt, fine_tuning)
    return [part.encode() for part in format_literal(key_fields).split(_MAX_TOKENS_MARKER)]


def _stat_model_files(settings: TeacherSettings) -> list[tuple[str, int, int]]:
    """Returns (name, size, mtime) for each file of a local model, so that replacing the model changes the cache key."""
    directory = Path(str(settings.teacher)).expanduser()
    if settings.teacher_url or not directory.is_dir():
        return []
    paths = sorted(filter(Path.is_file, directory.iterdir()))
    return [(path.name, path.stat().st_size, int(path.stat().st_mtime)) for path in paths]


class ResponseCache:
    """An append-only log of checksummed JSON lines.

    Each process appends to a separate file, which is safe on a shared file system, and builds a private index of all
    the files in `directory`. FAILED and REJECTED replies can succeed later, so they are only indexed.
    """

    def __init__(self, directory: Path, key_prefix: str = "") -> None:
        self._directory = directory
        self._key_prefix = key_prefix
        self._file: IO[bytes] | None = None
        self._file_path = directory / f"{CACHE_FILE_PREFIX}{secrets.token_hex(8)}"
        self._unsaved_records: list[bytes] = []
        # An empty database name selects a temporary file, which bounds memory use.
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, record BLOB, has_error INTEGER)")
        self.load_directory(directory)

    def load_directory(self, directory: Path, skip_truncated: bool = False) -> None:
        for path in sorted(directory.glob(f"{CACHE_FILE_PREFIX}*")):
            self._load_file(path, skip_truncated)

    def export_updates(self) -> CacheUpdates:
        """Returns what this process has added, for `import_updates` in another process."""
        return self._file_path if self._file else None, self._unsaved_records

    def import_updates(self, updates: Iterable[CacheUpdates]) -> None:
        for path, unsaved_records in updates:
            if path:
                self._load_file(path, skip_truncated=False)
            for record in unsaved_records:
                self._index_record(record)

    def get_reply(self, text: str) -> TimedReply | None:
        row = self._index.execute("SELECT record FROM replies WHERE key = ?", [self._hash_text(text)]).fetchone()
        return row and _RECORD_DECODER.decode(row[0])[1]

    def add_reply(self, text: str, timed_reply: TimedReply) -> None:
        """The record is flushed immediately, so it survives a kill of this process."""
        record = msgspec.json.encode((self._hash_text(text), timed_reply)) + b"\n"
        if timed_reply.reply.error in (FAILED, REJECTED):
            self._unsaved_records.append(record)
        else:
            self._file = self._file or self._file_path.open("ab")
            self._file.write(add_checksum(record, hexadecimal=True))
            self._file.flush()
        self._index_record(record)

    def sync_file(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._index.close()
        if self._file:
            self._file.close()

    def _load_file(self, path: Path, skip_truncated: bool) -> None:
        with path.open("rb") as lines:
            for line in lines:
                # A killed process can leave a truncated last line, which fails verification.
                if (record := verify_checksum(line, hexadecimal=True)) is not None:
                    self._index_record(record, skip_truncated)

    def _index_record(self, record: bytes, skip_truncated: bool = False) -> None:
        """The first record of a key wins, unless it has an error and `record` has none."""
        key, (reply, _) = _RECORD_DECODER.decode(record)
        if not (skip_truncated and reply.error == TRUNCATED):
            self._index.execute(
                "INSERT INTO replies VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE "
                "SET record = excluded.record, has_error = 0 WHERE has_error AND NOT excluded.has_error",
                [key, record, bool(reply.error or not reply.summary)],
            )

    def _hash_text(self, text: str) -> str:
        return xxhash.xxh3_128_hexdigest((self._key_prefix + text).encode())
