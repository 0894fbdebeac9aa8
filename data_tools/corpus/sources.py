"""Resolves a `--data` value (a file, a directory or a Hub dataset) to streams of texts and reference summaries."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from winsum.data_tools.corpus import directories, hub
from winsum.data_tools.corpus.schema import UNSPLIT_NAME, compute_source_fingerprint
from winsum.data_tools.corpus.splitting import Example, clean_example, create_no_examples_error
from winsum.data_tools.formats.cells import parse_references
from winsum.data_tools.formats.columns import ColumnSpec, PreferredColumns, format_names
from winsum.data_tools.formats.files import hash_files
from winsum.data_tools.formats.readers import open_table
from winsum.data_tools.formats.table import Table, iter_chunks
from winsum.data_tools.hashing import format_literal
from winsum.data_tools.settings import PairSettings
from winsum.errors import InputError


@dataclass(frozen=True)
class PairSource:
    """An `ExampleSource` of the raw, uncleaned texts and reference summaries in `tables`."""

    tables: Sequence[Table]
    paths: Sequence[Path]  # the files to hash; empty for Hugging Face datasets and paired directories
    settings: PairSettings

    @property
    def name(self) -> str:
        return _abbreviate_names([table.name for table in self.tables])

    @property
    def columns(self) -> PreferredColumns | None:
        return _get_preferred_columns(self.tables[0]) if self.tables[0].has_column_names else None

    @property
    def fields(self) -> list[str]:
        return list(self.tables[0].fields)

    def compute_fingerprint(self) -> str:
        """Depends on the content and on how it is parsed, but not on file paths or modification times.

        Checkpoints store the result, so a flag that only confirms the inferred parse must not change it.
        """
        skips_header = any(table.skipped_header_count for table in self.tables)
        return compute_source_fingerprint(
            hash_files(self.paths) if self.paths else "".join(map(_hash_rows, self.tables)),
            [table.selected_columns for table in self.tables],
            encoding=self.settings.encoding,
            header_row=self.settings.header_row if skips_header else None,
            ignores_quotes=self.settings.quoting == "none",
            join_lists=self.settings.join_lists,
            fields=self.tables[0].fields,
        )

    def describe_tables(self) -> str:
        """Returns one line for each group of tables with the same columns and notes."""
        names_by_description: dict[str, list[str]] = {}
        for table in self.tables:
            description = table.describe_columns() + self._describe_lists(table) + _describe_unused_columns(table)
            names_by_description.setdefault(description, []).append(table.name)
        return "\n  ".join(
            f"{_abbreviate_names(names)}: {description}" for description, names in names_by_description.items()
        )

    def _describe_lists(self, table: Table) -> str:
        if not (list_columns := [name for name in table.selected_columns[1:] if name in table.list_columns]):
            return ""
        names = format_names(list_columns)
        if self.settings.join_lists:
            return f"; each list in {names} is joined into one summary"
        return f"; each item of a list in {names} is a reference (--join-lists makes them one summary)"

    def iter_chunks(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        for examples in iter_chunks(self._iter_examples(), lambda example: len(example[0]) + sum(map(len, example[1]))):
            yield [text for text, _ in examples], [references for _, references in examples]

    def read_first_examples(self, max_count: int) -> list[Example]:
        """Returns up to `max_count` cleaned examples that have a text and a summary. Raises InputError if none has."""
        cleaned = (clean_example(text, references, Counter()) for text, references in self._iter_examples())
        if not (examples := list(itertools.islice(filter(None, cleaned), max_count))):
            raise create_no_examples_error(self)
        return examples

    def _iter_examples(self) -> Iterator[Example]:
        parse = _parse_joined_reference if self.settings.join_lists else parse_references
        for table in self.tables:
            summary_columns = table.selected_columns[1:]
            for row_number, row in table.iter_rows(selected_only=True):
                references: list[str] = []
                for column in summary_columns:
                    references += table.read_cell(row_number, row, column, parse)
                yield table.get_text(row_number, row), references


def _abbreviate_names(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def _hash_rows(table: Table) -> str:
    """Returns the content hash of a table that is not backed by one file."""
    digest = xxhash.xxh3_128()
    for _, row in table.iter_rows(selected_only=True):
        digest.update(format_literal(row).encode())
    return digest.hexdigest()


def _get_preferred_columns(table: Table) -> PreferredColumns:
    text_column, *summary_columns = table.selected_columns
    return text_column, summary_columns[0] if summary_columns else None


def _inherit_columns(column_spec: ColumnSpec, table: Table) -> ColumnSpec:
    """Returns a spec that selects the same columns in later tables as `column_spec` selected in `table`."""
    return replace(
        column_spec,
        preferred=_get_preferred_columns(table),
        fields=tuple(table.fields.values()),
        field_labels=tuple(table.fields),
    )


def _describe_unused_columns(table: Table) -> str:
    unused_columns = [name for name in table.columns if name not in table.required_columns]
    return f"; not used: {format_names(unused_columns, 10)}" if unused_columns and table.has_column_names else ""


def _parse_joined_reference(cell: object) -> list[str]:
    return [" ".join(sentences)] if (sentences := parse_references(cell)) else []


class SourceCollection:
    """The opened inputs. `splits` is keyed by role name, or by `UNSPLIT_NAME` for training data without splits."""

    def __init__(
        self,
        settings: PairSettings,
        preferred_columns: PreferredColumns = (None, None),
        model_fields: Sequence[str] | None = None,
    ) -> None:
        """`preferred_columns` and `model_fields` come from the trained model that will read the texts."""
        self.splits: dict[str, PairSource] = {}
        self._settings = settings
        self._ignored_messages: list[str] = []
        self._column_spec = ColumnSpec.from_text_columns(
            settings.text_columns, model_fields, summary=settings.summary_column, preferred=preferred_columns
        )

    def add_splits(self, data: str, required_split: str, optional_splits: Sequence[str] = ()) -> None:
        """Opens `required_split` of `data` (all rows, if it has no splits), and those `optional_splits` that exist."""
        path = Path(data).expanduser()
        if hub.is_saved_dataset(path) or not path.exists():
            self._add_dataset(data, required_split, optional_splits)
        elif path.is_dir():
            self._add_directory(path, required_split, optional_splits)
        else:
            self._register_source(UNSPLIT_NAME, required_split, self._open_source([path]))

    def add_auxiliary_data(self, data: str, role_name: str, has_summaries: bool, label_column: str | None) -> None:
        """Opens `data`, or its train split, as `role_name`. Its column names may differ from the training data's."""
        column_spec = replace(
            self._column_spec, summary=label_column if has_summaries else None, needs_summary=has_summaries
        )
        if self.splits and not column_spec.fields:
            column_spec = replace(column_spec, text=None)
        if has_summaries:  # "summary" is the default output column of `winsum label`
            column_spec = replace(column_spec, preferred=(column_spec.preferred[0], "summary"))
        auxiliary = SourceCollection(self._settings)
        auxiliary._column_spec = column_spec
        try:
            auxiliary.add_splits(data, "train")
        except InputError as error:
            raise InputError(str(error).replace("--summary-column", "--label-column")) from None
        self._register_source(role_name, role_name, *auxiliary.splits.values())
        self._ignored_messages += auxiliary._ignored_messages

    def describe_sources(self) -> str:
        """Returns a report of each split's files and columns, and of the ignored files."""
        shows_split = len(self.splits) > 1 or "train" in self.splits
        lines = [
            f"Reading {f'{split} from ' if shows_split else ''}{source.describe_tables()}"
            for split, source in self.splits.items()
        ]
        return "\n".join(lines + self._ignored_messages)

    def _register_source(self, split: str, required_split: str, source: PairSource) -> None:
        """The first source determines the preferred columns of all later ones."""
        if self._column_spec.fields and not source.fields:
            raise InputError(
                f"{source.name} has no columns, so it lacks the fields {format_names(self._column_spec.fields)}"
            )
        self.splits[required_split if split == UNSPLIT_NAME and required_split != "train" else split] = source
        if len(self.splits) == 1 and source.columns:
            self._column_spec = _inherit_columns(self._column_spec, source.tables[0])

    def _open_source(self, paths: list[Path]) -> PairSource:
        tables: list[Table] = []
        hashed_paths: list[Path] = []
        column_spec = self._column_spec
        for path in paths:
            if path.is_dir():
                tables.append(directories.PairedDirectoriesTable(path, column_spec, self._settings.encoding))
                continue
            if column_spec.needs_summary and (pair := directories.find_parallel_files(path)):
                tables.append(directories.ParallelTextTable(*pair, self._settings.encoding))
                hashed_paths.extend(pair)
            else:
                tables.append(open_table(path, column_spec, self._settings))
                hashed_paths.append(path)
            if tables[0].has_column_names:
                column_spec = _inherit_columns(column_spec, tables[0])
        return PairSource(tables, hashed_paths, self._settings)

    def _add_directory(self, directory: Path, required_split: str, optional_splits: Sequence[str]) -> None:
        paths_by_split = directories.find_split_paths(directory, required_split, self._column_spec)
        used_paths: set[Path] = set()
        for split in (UNSPLIT_NAME, required_split, *optional_splits):
            if split in paths_by_split:
                shards = directories.select_shards(split, paths_by_split[split])
                source = self._open_source(shards)
                self._register_source(split, required_split, source)
                used_paths.update(shards, source.paths)
        if UNSPLIT_NAME not in paths_by_split:
            parents = {path.parent for path in used_paths} | {directory}
            siblings = {path for parent in parents for path in directories.list_visible_paths(parent, "*")}
            ignored_paths = sorted(siblings - used_paths - parents)
            self._record_ignored(str(directory), [str(path.relative_to(directory)) for path in ignored_paths])

    def _add_dataset(self, data: str, required_split: str, optional_splits: Sequence[str]) -> None:
        datasets_by_name = hub.load_splits(data)
        all_names = list(datasets_by_name)
        split_by_name = {UNSPLIT_NAME: UNSPLIT_NAME} if all_names == [UNSPLIT_NAME] else {}
        for split in (required_split, *optional_splits):
            names = [name for name in all_names if directories.SPLIT_ALIASES.get(name.lower()) == split]
            if len(names) > 1:
                raise InputError(f"{data}: {format_names(names)} could each be the {split} split; name one of them")
            split_by_name |= dict.fromkeys(names, split)
        if not {UNSPLIT_NAME, required_split} & set(split_by_name.values()):
            separator = "/" if Path(data).expanduser().exists() else "#"
            raise InputError(
                f"{data}: no {required_split} split; name one of {format_names(all_names)} as {data}{separator}SPLIT"
            )
        for name, split in split_by_name.items():
            table = hub.DatasetTable(f"{data} ({name})", datasets_by_name[name], self._column_spec)
            self._register_source(split, required_split, PairSource([table], [], self._settings))
        self._record_ignored(data, [name for name in all_names if name not in split_by_name])

    def _record_ignored(self, location: str, names: list[str]) -> None:
        if names:
            self._ignored_messages.append(f"Ignored in {location}: {format_names(names, 10)}")
