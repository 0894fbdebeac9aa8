"""Dataset directory layouts: files named after splits, shards, parallel files, and paired subdirectories."""

import re
from itertools import zip_longest
from pathlib import Path

from winsum.data_tools.corpus.schema import UNSPLIT_NAME
from winsum.data_tools.formats import files
from winsum.data_tools.formats.columns import ColumnSpec, format_names
from winsum.data_tools.formats.readers import open_lines
from winsum.data_tools.formats.table import NumberedRows, Table
from winsum.errors import InputError

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
PARALLEL_NAMES = [("src", "tgt"), ("src", "trg"), ("source", "target"), ("article", "title"), ("document", "summary")]
_STRUCTURED_EXTENSIONS = (*files.FORMAT_BY_EXTENSION, *files.UNSUPPORTED_EXTENSIONS)
DATA_EXTENSIONS = (*_STRUCTURED_EXTENSIONS, ".txt")
_SHARD_NUMBER_PREFIXES = (*SPLIT_ALIASES, "part", "shard", "chunk", "batch", "data")
_CONTENT_HASH_PATTERN = re.compile(r"(?<![0-9a-f])[0-9a-f]{16}(?![0-9a-f])")  # in the names of Hugging Face shards


def list_visible_paths(directory: Path, pattern: str) -> list[Path]:
    """Returns the sorted matches of the glob `pattern`, without dotfiles and Office lock files."""
    return [
        path
        for path in sorted(directory.glob(pattern))
        if not any(part.startswith((".", "~$")) for part in path.relative_to(directory).parts)
    ]


class ParallelTextTable(Table):
    """Line N of `summary_path` is the summary of line N of `text_path`."""

    STORED_NAME = "ParallelText"

    def __init__(self, text_path: Path, summary_path: Path, encoding: str) -> None:
        super().__init__(f"{text_path} + {summary_path.name}")
        self._tables = [open_lines(path, encoding) for path in (text_path, summary_path)]
        self.columns = self.selected_columns = ["text", "summary"]
        self.notes = ["line N of the second file is the summary of line N of the first"]

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        row_pairs = zip_longest(*(table.iter_rows() for table in self._tables))
        for line_number, (text_row, summary_row) in enumerate(row_pairs, 1):
            if text_row and summary_row:
                yield line_number, {"text": text_row[1]["text"], "summary": summary_row[1]["text"]}
            elif (text_row or summary_row)[1]["text"].strip():
                longer, shorter = self._tables if text_row else self._tables[::-1]
                raise InputError(
                    f"{longer.name}, line {line_number}: {shorter.name} has ended; "
                    "parallel files must have the same number of lines"
                )


class PairedDirectoriesTable(Table):
    """Each subdirectory is a column, and the files with the same relative path and stem form a row."""

    STORED_NAME = "PairedFolders"

    def __init__(self, directory: Path, column_spec: ColumnSpec, encoding: str) -> None:
        super().__init__(str(directory))
        self._encoding = encoding
        self.columns = [path.name for path in list_visible_paths(directory, "*/")]
        self.selected_columns = column_spec.resolve_columns(self.columns, self.name)
        self._paths_by_column = {name: _index_files_by_stem(directory / name) for name in self.selected_columns}
        text_column, *summary_columns = self.selected_columns
        self.notes = [f"texts from the directory {text_column!r}, summaries from {format_names(summary_columns)}"]
        text_stems = self._paths_by_column[text_column].keys()
        if unpaired := sorted(text_stems ^ self._paths_by_column[summary_columns[0]].keys()):
            self.notes.append(f"{len(unpaired):,} without a matching file name: {format_names(unpaired, 3)}")
        all_names = [path.name for path in list_visible_paths(directory, "*")]
        if ignored_names := [name for name in all_names if name not in self.selected_columns]:
            self.notes.append(f"ignored {format_names(ignored_names, 10)}")

    @staticmethod
    def matches_layout(directory: Path, column_spec: ColumnSpec) -> bool:
        """Returns False if all files are named after splits, as source/train.txt is: such a file has many texts."""
        has_columns = column_spec.matches_names([path.name for path in list_visible_paths(directory, "*/")])
        return has_columns and not all(path.stem.lower() in SPLIT_ALIASES for path in directory.glob("*/[!.]*"))

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        stems = sorted(set().union(*self._paths_by_column.values()))
        for row_number, stem in enumerate(stems, 1):
            row = {name: self._read_text(paths[stem]) for name, paths in self._paths_by_column.items() if stem in paths}
            yield row_number, row

    def _read_text(self, path: Path) -> str:
        lines = []
        character_count = 0
        for line in files.read_lines(path, self._encoding):
            lines.append(line)
            character_count += len(line)
            if character_count > files.MAX_ROW_CHARACTERS:
                raise InputError(f"{path}: {files.ROW_TOO_LONG_MESSAGE}")
        return "".join(lines).strip()


def _index_files_by_stem(directory: Path) -> dict[str, Path]:
    paths_by_stem: dict[str, Path] = {}
    for path in filter(Path.is_file, list_visible_paths(directory, "**/*")):
        if files.get_extension(path) in _STRUCTURED_EXTENSIONS:
            raise InputError(f"{path}: each file in a directory of texts or summaries must be one plain text")
        first_path = paths_by_stem.setdefault(str(path.relative_to(directory).with_suffix("")), path)
        if first_path != path:
            raise InputError(f"{first_path} and {path.name} have the same stem, by which files are paired; keep one")
    return paths_by_stem


def _tokenize_name(name: str) -> list[str]:
    """Splits the lowercased `name` into runs of letters and the separators between them."""
    return re.split(r"([a-z]+)", name.lower())


def find_parallel_files(path: Path) -> tuple[Path, Path] | None:
    """Returns the (texts, summaries) pair that includes `path`. The two names differ by a pair of `PARALLEL_NAMES`."""
    if not path.is_file() or files.get_extension(path) in files.FORMAT_BY_EXTENSION:
        return None
    tokens = _tokenize_name(path.name)
    is_summary_by_name = {}  # candidate name of the other file -> whether that file has the summaries
    for index, token in enumerate(tokens):
        for source_name, target_name in PARALLEL_NAMES:
            if token in (source_name, target_name):
                replacement = target_name if token == source_name else source_name
                is_summary_by_name["".join([*tokens[:index], replacement, *tokens[index + 1 :]])] = token == source_name
    if not is_summary_by_name:
        return None
    with files.translate_read_errors(path.parent):
        for sibling in sorted(path.parent.iterdir()):
            if sibling.name.lower() in is_summary_by_name:
                return (path, sibling) if is_summary_by_name[sibling.name.lower()] else (sibling, path)
    if {"src", "tgt", "trg"}.intersection(tokens) or files.get_extension(path) in (".source", ".target"):
        raise InputError(f"{path}: its parallel file {next(iter(is_summary_by_name))} is missing")
    return None


def _infer_split(name: str) -> str | None:
    splits = {SPLIT_ALIASES[token] for token in _tokenize_name(name) if token in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def find_split_paths(directory: Path, required_split: str, column_spec: ColumnSpec) -> dict[str, list[Path]]:
    """Searches `directory`, then its subdirectories, as in data/train-00000.parquet or train/part-0.parquet."""
    for pattern in ("*", "*/*"):
        if pattern == "*/*" and PairedDirectoriesTable.matches_layout(directory, column_spec):
            return {UNSPLIT_NAME: [directory]}
        paths_by_split: dict[str, list[Path]] = {}
        for path in list_visible_paths(directory, pattern):
            if split := _infer_split(str(path.relative_to(directory))):
                if pair := find_parallel_files(path):
                    is_data = pair[0] == path
                elif path.is_dir():
                    is_data = pattern == "*" and PairedDirectoriesTable.matches_layout(path, column_spec)
                else:
                    is_data = path.is_file() and files.get_extension(path) in DATA_EXTENSIONS
                if is_data:
                    paths_by_split.setdefault(split, []).append(path)
        if required_split in paths_by_split:
            return paths_by_split
    contents = format_names([path.name for path in list_visible_paths(directory, "*")], 10) or "nothing"
    raise InputError(
        f"{directory}: no {required_split} file (such as {required_split}.csv, or {required_split}.src and "
        f"{required_split}.tgt), and no subdirectories such as texts/ and summaries/; it contains {contents}; "
        "pass one file, or name the two subdirectories with --text-column and --summary-column"
    )


def select_shards(split: str, paths: list[Path]) -> list[Path]:
    """Several files form one split only if they are numbered shards. train_v1.csv and train_v2.csv are not."""
    shards = [path for path in paths if files.get_extension(path) != ".txt" or find_parallel_files(path)] or paths
    names = [_CONTENT_HASH_PATTERN.sub("", str(path).lower()) for path in shards]
    if count_match := re.search(r"\d-of-(\d+)[^/]*$", names[0]):
        if len(shards) != (expected_count := int(count_match[1])):
            raise InputError(f"{shards[0]}: the {split} split has {len(shards)} files, not {expected_count}")
    elif len(shards) > 1 and not _is_shard_sequence(names):
        flag = "--data" if split == "train" else f"--{split}-data"
        raise InputError(
            f"{', '.join(map(str, shards[:5]))}: each could be the {split} split; name one with "
            f"{flag}, or number the shards {split}-0, {split}-1 and so on"
        )
    return shards


def _is_shard_sequence(names: list[str]) -> bool:
    """Returns whether `names` differ only in one shard number, which counts up from 0 or 1."""
    segments = [re.split(r"(\d+)", name) for name in names]  # the numbers are at odd indices
    differing_indices = [index for index, values in enumerate(zip_longest(*segments)) if len(set(values)) > 1]
    if len(differing_indices) != 1 or not (index := differing_indices[0]) % 2:
        return False
    numbers = sorted(int(name_segments[index]) for name_segments in segments)
    has_shard_prefix = re.sub(r"[\W_]+$", "", segments[0][index - 1]).endswith(_SHARD_NUMBER_PREFIXES)
    is_zero_padded = segments[0][index].startswith("00")
    is_consecutive = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    return (has_shard_prefix or is_zero_padded) and numbers[0] <= 1 and is_consecutive
