"""Pseudo-labelling before training: the teacher labels the training texts, and a test sample for the report."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from winsum.atomic import open_atomically, write_atomically
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.splitting import TEST, TRAIN, UNLABELLED, Example, SplitAssignment
from winsum.data_tools.formats.files import hash_files
from winsum.data_tools.formats.table import iter_chunks
from winsum.errors import InputError
from winsum.trainer.distributed.chunked_work import ChunkedWork
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.settings.teacher import TeacherSettings, find_prompt_columns
from winsum.trainer.teacher import schema
from winsum.trainer.teacher.inputs import ColumnIndex
from winsum.trainer.teacher.prompts import Pair
from winsum.trainer.teacher.schema import SUMMARY_KEY, TEXT_KEY, TimedReply
from winsum.trainer.teacher.teacher import LABEL_CHUNK_ROWS, Teacher, format_error_counts

_MAX_TEST_ROWS = 500
_TEXTS_PER_TEST_ROW = 20  # the test sample adds at most 5% to the cost of labelling
_MAX_GOLD_PAIRS = 4096


@dataclass(frozen=True)
class TeacherLabels:
    """A run's `teacher/` directory. Implements `ExampleSource` for the pseudo-labelled pairs."""

    directory: Path

    @property
    def path(self) -> Path:
        return self.directory / schema.LABELS_FILE

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def metadata(self) -> dict[str, Any]:
        """`schema.LabelMetadata` with its stored keys; empty until labelling is complete."""
        path = self.directory / schema.METADATA_FILE
        return json.loads(path.read_bytes()) if path.is_file() else {}

    def compute_fingerprint(self) -> str:
        return hash_files([self.path])

    def iter_chunks(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        for rows in iter_chunks(_read_records(self.path), lambda row: len(row[TEXT_KEY])):
            yield [row[TEXT_KEY] for row in rows], [[row[SUMMARY_KEY]] for row in rows]

    def read_test_rows(self) -> list[tuple[Example, str]]:
        """Returns the test sample: each example with the teacher's summary."""
        records = _read_records(self.directory / schema.TEST_FILE)
        return [((text, references), summary) for text, references, summary in records]


def label_training_texts(
    settings: TeacherSettings,
    builder: CorpusBuilder,
    directory: Path,
    distributed: DistributedContext,
    has_checkpoint: bool,
    check_stop: Callable[[], None],
) -> TeacherLabels:
    """Collective. If `directory` has complete labels for the same data and settings, the teacher is not loaded."""
    labels = TeacherLabels(directory)
    request = {schema.DATA_KEY: builder.key} | {name: getattr(settings, name) for name in schema.LABEL_SETTING_NAMES}
    stored_metadata = distributed.run_on_main(lambda: labels.metadata)
    # Failed requests are retried until a checkpoint depends on the labels.
    needs_retry = not has_checkpoint and schema.FAILED in stored_metadata.get(schema.ERROR_COUNTS_KEY, {})
    if stored_metadata.get(schema.REQUEST_KEY) == request and not needs_retry:
        return labels
    if has_checkpoint:
        raise InputError(
            f"--output-dir {directory.parent} contains a run with different data or teacher settings; "
            "use another --output-dir"
        )
    settings.check_dependencies()
    texts_path = directory / schema.TEXTS_FILE
    column_index = ColumnIndex(find_prompt_columns(settings.teacher_prompt), builder.sources.values())
    pairs, test_examples, text_count = distributed.run_on_main(
        lambda: _select_texts(builder, column_index, texts_path, settings.teacher_rows)
    )
    with closing(Teacher(settings, pairs, directory, distributed, check_stop)) as teacher:

        def label_texts(texts: list[str]) -> list[TimedReply]:
            return teacher.label_inputs(list(map(column_index.build_input, texts)))

        chunked_work = ChunkedWork(
            "Labelling",
            lambda: iter_chunks(_read_records(texts_path), len, LABEL_CHUNK_ROWS),
            label_texts,
            TimedReply,
            row_count=text_count,
            hide_progress=not distributed.is_main,
        )
        teacher.label_shard(map(column_index.build_input, _read_records(texts_path)), text_count)

        def write_outputs() -> None:
            error_counts, first_chunk_replies = _write_labels(labels.path, chunked_work.iter_results())
            labelled_count = error_counts[None]
            distributed.log_on_main(
                f"{settings.public_name} labelled {labelled_count:,} of {text_count:,} texts"
                f"{format_error_counts(error_counts)}."
            )
            if not labelled_count:
                raise teacher.create_no_summary_error(error_counts)
            test_replies = _write_test_rows(directory / schema.TEST_FILE, label_texts, test_examples)
            rate_sample = test_replies or first_chunk_replies
            metadata = schema.LabelMetadata(
                request=request,
                teacher_name=settings.public_name,
                fine_tuning_steps=teacher.fine_tuning_steps,
                few_shot_count=len(teacher.prompt.few_shot_examples),
                labelled_count=labelled_count,
                error_counts={error: count for error, count in error_counts.items() if error},
                texts_per_second=len(rate_sample) / sum(reply.elapsed_seconds for reply in rate_sample),
            )
            content = json.dumps(msgspec.to_builtins(metadata), indent=2).encode()
            write_atomically(directory / schema.METADATA_FILE, content)
            texts_path.unlink()

        distributed.run_on_main(write_outputs)
    return labels


def sample_gold_pairs(splits: SplitAssignment, column_index: ColumnIndex) -> list[Pair]:
    """Returns training pairs for the teacher's fine-tuning or few-shot examples."""
    examples = splits.sample_examples(TRAIN, _MAX_GOLD_PAIRS)
    return [(column_index.get_value_lines(text) + text, references[0]) for text, references in examples]


def _select_texts(
    builder: CorpusBuilder, column_index: ColumnIndex, texts_path: Path, max_count: int | None
) -> tuple[list[Pair], list[Example], int]:
    """Writes up to `max_count` texts to `texts_path`: unlabelled texts, then training texts, and no held-out text.

    Returns the gold pairs for the teacher, the test examples to score it on, and the number of texts written.
    """
    texts_path.parent.mkdir(0o700, exist_ok=True)
    texts_path.with_name(schema.METADATA_FILE).unlink(missing_ok=True)
    spool_path = texts_path.with_name("spool")
    splits = SplitAssignment(builder.sources, spool_path, builder.fields, has_teacher=True)
    examples = itertools.chain(splits.iter_examples(UNLABELLED), splits.iter_examples(TRAIN))
    text_count = 0
    with open_atomically(texts_path) as file:
        for text, _ in itertools.islice(examples, max_count):
            file.write(_encode_records([text]))
            text_count += 1
    pairs = sample_gold_pairs(splits, column_index)
    test_examples = splits.sample_examples(TEST, min(_MAX_TEST_ROWS, max(1, text_count // _TEXTS_PER_TEST_ROW)))
    spool_path.unlink()
    return pairs, test_examples, text_count


def _write_labels(
    path: Path, results: Iterable[tuple[list[str], list[TimedReply]]]
) -> tuple[Counter[str | None], list[TimedReply]]:
    """Writes the texts that have a summary. Returns the count of each Reply.error, and the first chunk's replies."""
    error_counts = Counter[str | None]()
    first_chunk_replies: list[TimedReply] = []
    with open_atomically(path) as file:
        for texts, replies in results:
            error_counts.update(reply.error for reply, _ in replies)
            first_chunk_replies = first_chunk_replies or replies
            rows = [
                {TEXT_KEY: text, SUMMARY_KEY: reply.summary}
                for text, (reply, _) in zip(texts, replies, strict=True)
                if reply.summary
            ]
            file.write(_encode_records(rows))
    return error_counts, first_chunk_replies


def _write_test_rows(
    path: Path, label_texts: Callable[[list[str]], list[TimedReply]], examples: list[Example]
) -> list[TimedReply]:
    """Labels `examples`, writes one [text, references, summary] array per line, and returns the replies."""
    replies = label_texts([text for text, _ in examples])
    rows = [(*example, reply.summary) for example, (reply, _) in zip(examples, replies, strict=True)]
    write_atomically(path, _encode_records(rows))
    return replies


def _encode_records(records: list[Any]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)


def _read_records(path: Path) -> Iterator[Any]:
    with path.open("rb") as lines:
        yield from map(msgspec.json.decode, lines)
