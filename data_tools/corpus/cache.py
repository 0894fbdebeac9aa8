"""The cache of tokenized corpora, keyed by file content and settings."""

import json
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from winsum.atomic import create_directory_atomically
from winsum.cache_directory import get_cache_directory
from winsum.data_tools.corpus import schema
from winsum.data_tools.corpus.prepared import Corpus, write_corpus
from winsum.data_tools.corpus.sources import SourceCollection
from winsum.data_tools.corpus.splitting import PSEUDO_LABELLED, UNLABELLED, ExampleSource, SplitAssignment
from winsum.data_tools.corpus.synthetic import SyntheticReviews
from winsum.data_tools.formats.files import hash_files
from winsum.data_tools.settings import DataSettings
from winsum.errors import InputError
from winsum.locking import ExclusiveLock
from winsum.modeling.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class CorpusBuilder:
    """The constructor opens and validates the input files and computes `key`. `prepare_corpus` tokenizes them."""

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: Tokenizer | None = None,
        model_fields: Sequence[str] | None = None,
        pseudo_labels: ExampleSource | None = None,
    ) -> None:
        """`tokenizer` and `model_fields` come from a trained model, and `pseudo_labels` from this run's teacher."""
        self.settings = settings
        self.tokenizer = tokenizer
        self._model_fields = model_fields
        self._pseudo_labels = pseudo_labels
        self._collection = _open_sources(settings, model_fields)
        first_source = next(iter(self._collection.splits.values()), None)
        self.columns = (first_source and first_source.columns) or (None, None)  # the text and summary column names
        self.fields = first_source.fields if first_source else []
        self.sources: dict[str, ExampleSource] = dict(self._collection.splits)
        if not self.sources:
            self.sources[schema.UNSPLIT_NAME] = SyntheticReviews()
        if pseudo_labels:
            self.sources[schema.ROLE_NAMES[PSEUDO_LABELLED]] = pseudo_labels
        fingerprints = {name: source.compute_fingerprint() for name, source in self.sources.items()}
        self.key = schema.compute_cache_key(settings, fingerprints, tokenizer.serialized if tokenizer else b"")

    def with_tokenizer(self, tokenizer: Tokenizer) -> "CorpusBuilder":
        return CorpusBuilder(self.settings, tokenizer, self._model_fields, self._pseudo_labels)

    def with_pseudo_labels(self, pseudo_labels: ExampleSource) -> "CorpusBuilder":
        return CorpusBuilder(self.settings, self.tokenizer, self._model_fields, pseudo_labels)

    def describe_sources(self) -> str:
        """Returns a report of each split's files and columns, the ignored files, and the splits to hold out."""
        lines = [self._collection.describe_sources() or "Generating synthetic reviews"]
        if missing_splits := [split for split in ("validation", "test") if split not in self.sources]:
            flags = " or ".join(f"--{split}-data" for split in missing_splits)
            lines.append(
                f"Holding out {' and '.join(missing_splits)} rows from the training data; override with {flags}"
            )
        return "\n".join(lines)

    def prepare_corpus(self) -> Corpus:
        """Returns the cached corpus, after writing it if it is missing or corrupt.

        One process writes it. The others block on a file lock, which unlike a collective has no timeout.
        """
        cache_root = get_cache_directory(self.settings.cache_dir)
        cache_root.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = cache_root / schema.CACHE_DIRECTORY_TEMPLATE.format(key=self.key, version=schema.CACHE_VERSION)
        if directory.exists() and not os.access(directory, os.R_OK):
            raise InputError(f"{directory} belongs to another user; pass a different --cache-dir")
        if not _has_valid_checksums(directory):
            with ExclusiveLock(cache_root / schema.LOCK_FILE_TEMPLATE.format(key=self.key)):
                if not _has_valid_checksums(directory):
                    self._write_cache_entry(directory)
        return Corpus(directory)

    def prepare_for_new_run(self) -> Corpus:
        """Like `prepare_corpus`, but extends `tokenizer` if the texts use a script that it does not cover."""
        corpus = self.prepare_corpus()
        return self.with_tokenizer(corpus.extended_tokenizer).prepare_corpus() if corpus.extended_tokenizer else corpus

    def _write_cache_entry(self, directory: Path) -> None:
        if directory.exists():
            logger.info("Preparing the data in %s again: the cached copy is corrupt or has no checksums", directory)
            shutil.rmtree(directory)
        else:
            logger.info("Preparing the data in %s", directory)
        # Owner-only permissions: the entry contains the user's texts, and other users may share the cache root.
        with create_directory_atomically(directory, mode=0o700) as staging_directory:
            spool_path = staging_directory / "spool"
            has_teacher = schema.ROLE_NAMES[PSEUDO_LABELLED] in self.sources
            assignment = SplitAssignment(self.sources, spool_path, self.fields, has_teacher)
            write_corpus(staging_directory, assignment, self.settings, self.tokenizer)
            spool_path.unlink()
            paths = sorted(filter(Path.is_file, staging_directory.rglob("*")))
            file_names = [str(path.relative_to(staging_directory)) for path in paths]
            (staging_directory / schema.CHECKSUMS_FILE).write_bytes(_encode_checksums(staging_directory, file_names))
            for file_name in (*file_names, schema.CHECKSUMS_FILE):
                (staging_directory / file_name).chmod(0o600)


def _open_sources(settings: DataSettings, model_fields: Sequence[str] | None) -> SourceCollection:
    collection = SourceCollection(settings, model_fields=model_fields)
    split_overrides = {"validation": settings.validation_data, "test": settings.test_data}
    if settings.data is not None:
        collection.add_splits(settings.data, "train", [split for split, data in split_overrides.items() if not data])
    for split, data in split_overrides.items():
        if data:
            collection.add_splits(data, split)
    for role, data in ((UNLABELLED, settings.unlabelled), (PSEUDO_LABELLED, settings.teacher_labels)):
        if data:
            collection.add_auxiliary_data(data, schema.ROLE_NAMES[role], role == PSEUDO_LABELLED, settings.label_column)
    return collection


def _encode_checksums(directory: Path, file_names: list[str]) -> bytes:
    return json.dumps({name: hash_files([directory / name]) for name in file_names}).encode()


def _has_valid_checksums(directory: Path) -> bool:
    try:
        stored_checksums = (directory / schema.CHECKSUMS_FILE).read_bytes()
        file_names = list(json.loads(stored_checksums))
        return bool(file_names) and stored_checksums == _encode_checksums(directory, file_names)
    except (OSError, ValueError, TypeError):
        return False
