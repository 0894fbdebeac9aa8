"""Resumable processing of any number of rows, in bounded memory and sharded across ranks. Imports no torch.

Chunk boundaries depend only on the input, and chunks are processed independently, so neither the world size nor a
restart changes a batch. Each chunk's results are saved as a part file, and the main rank reads the parts in order.
"""

import datetime
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from winsum.atomic import write_atomically
from winsum.checksum import add_checksum, verify_checksum
from winsum.errors import InputError, StopRequestedError
from winsum.progress import create_progress_bar

logger = logging.getLogger(__name__)

# Timeout of collective calls. After a restart, one rank may have far more unfinished chunks than another.
CHUNKED_WORK_TIMEOUT = datetime.timedelta(days=30)


def run_on_all_ranks(function: Callable[[], None], distributed: Any) -> None:
    """Collective. A StopRequestedError or InputError from `function` on any rank is raised on every rank."""
    local_error: Exception | None = None
    try:
        function()
    except (StopRequestedError, InputError) as error:
        local_error = error
    if first_error := next(filter(None, distributed.all_gather(local_error)), None):
        raise first_error


@dataclass
class ChunkedWork[Item, Result]:
    """Applies `process_chunk` to each chunk from `iter_chunks`, which must yield the same chunks on every call."""

    description: str  # of the progress bar
    iter_chunks: Callable[[], Iterator[list[Item]]]
    process_chunk: Callable[[list[Item]], list[Result]]
    result_type: Any  # the msgspec type of one result in a part file
    row_count: int | None = None
    hide_progress: bool = False

    def iter_results(self, parts_directory: Path | None = None) -> Iterator[tuple[list[Item], list[Result]]]:
        """Yields each chunk with its results. Parts missing from `parts_directory` are computed and saved there."""
        for index, chunk in self._enumerate_chunks():
            if parts_directory:
                yield chunk, self._load_or_compute_part(parts_directory, index, chunk)
            else:
                yield chunk, self.process_chunk(chunk)

    def process_shard(self, parts_directory: Path, distributed: Any) -> None:
        """Saves this rank's parts and waits for the other ranks. Collective.

        With a world size of 1, all computation is deferred to `iter_results`.
        """
        parts_directory.mkdir(exist_ok=True)
        if distributed.is_main and (part_count := len(list(parts_directory.glob("[0-9]*")))):
            logger.info(f"Resuming: reusing {part_count:,} saved chunks.")
        if distributed.world_size == 1:
            return

        def save_local_parts() -> None:
            for index, chunk in self._enumerate_chunks():
                if index % distributed.world_size == distributed.rank:
                    self._load_or_compute_part(parts_directory, index, chunk)

        run_on_all_ranks(save_local_parts, distributed)

    def _load_or_compute_part(self, parts_directory: Path, index: int, chunk: list[Item]) -> list[Result]:
        """The checksum is seeded with `index`, so a part stored under another chunk's index fails verification."""
        path = parts_directory / str(index)
        if path.is_file():
            if (payload := verify_checksum(path.read_bytes(), seed=index)) is not None:
                return msgspec.msgpack.decode(payload, type=list[self.result_type])  # type: ignore[name-defined]
            logger.warning(f"saved chunk {index} in {parts_directory} is corrupt; recomputing it")
        results = self.process_chunk(chunk)
        write_atomically(path, add_checksum(msgspec.msgpack.encode(results), seed=index))
        return results

    def _enumerate_chunks(self) -> Iterator[tuple[int, list[Item]]]:
        with create_progress_bar(self.description, self.row_count, "rows", self.hide_progress) as progress_bar:
            for index, chunk in enumerate(self.iter_chunks()):
                yield index, chunk
                progress_bar.update(len(chunk))
