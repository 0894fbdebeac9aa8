"""The JSON Lines (JSONL) and JSON parser. The format is detected from the content, as extensions are often wrong."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from winsum.data_tools.formats import files
from winsum.data_tools.formats.cells import is_chat
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.table import NumberedRows, Row, Table
from winsum.errors import InputError

MAX_NESTING_DEPTH = 64
_TOO_DEEP_MESSAGE = f"the row is nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
_ROW_SEPARATORS = " \t\r\n,\ufeff"  # files concatenated with `cat` contain byte-order marks between rows
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_STREAM_BLOCK_CHARACTERS = 1 << 20
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)  # Python writes NaN for a missing value


class JsonTable(Table):
    """A JSON or JSON Lines file. `columns` are the keys of the first rows; later rows can have more."""

    STORED_NAME = "JsonTable"

    def __init__(self, path: Path, column_spec: ColumnSpec, encoding: str, is_json_lines: bool) -> None:
        super().__init__(str(path))
        self._path = path
        self._encoding = encoding
        self._nested_rows: list[Row] | None = None
        rows = self.iter_rows()
        first_rows = [row for _, row in islice(rows, 2)]
        if not first_rows:
            raise InputError(f"{path}: the file has no rows")
        if len(first_rows) == 1 and (nested_rows := _extract_nested_rows(first_rows[0])):
            keys = [key for key, value in first_rows[0].items() if is_json_lines or isinstance(value, str)]
            is_single_row = column_spec.matches_names(keys)
            if is_single_row and not is_json_lines and column_spec.matches_names(list(nested_rows[0])):
                raise InputError(
                    f"{path}: the top-level object could be one row or contain the rows; save the rows as .jsonl"
                )
            if not is_single_row:
                self._nested_rows = nested_rows
                self.notes = [f"the top-level object is read as a table of {len(nested_rows):,} rows"]
        self.select_columns(column_spec, self.iter_rows() if self._nested_rows else chain(enumerate(first_rows), rows))

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        return _convert_to_rows(self._nested_rows or self._parse_values(), self.name)

    def _parse_values(self) -> Iterator[Any]:
        """Yields one value per row. A document larger than `MAX_ROW_CHARACTERS` is parsed incrementally."""
        lines = files.read_lines(self._path, self._encoding, split_long_lines=True)
        non_blank_lines = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
        first_line_number, first_line = next(non_blank_lines, (0, ""))
        prefix = first_line.strip()
        if prefix[:1] + prefix.rstrip(",")[-1:] in ("{}", '""', ""):  # the first line is a complete value
            yield from _parse_json_lines(chain([first_line], lines), self.name, first_line_number)
            return
        buffered_lines = [first_line]
        buffered_size = len(first_line)
        while buffered_size <= files.MAX_ROW_CHARACTERS and (line := next(lines, "")):
            buffered_lines.append(line)
            buffered_size += len(line)
        has_several_objects = prefix == "{" and any(line.startswith("{") for line in buffered_lines[1:])
        if buffered_size <= files.MAX_ROW_CHARACTERS and not has_several_objects:
            # Unlike ijson, `_DECODER` accepts NaN.
            document = _decode_json("".join(buffered_lines).strip(), self.name, first_line_number)
            yield from document if isinstance(document, list) else [document]
            return
        yield from _parse_incrementally(chain(buffered_lines, lines), "item" if prefix[0] == "[" else "")


class JsonLinesStream(Table):
    """JSON Lines from a pipe. The columns are selected from the first row alone, so no read waits for a later row."""

    STORED_NAME = "LiveJsonLines"

    def __init__(self, name: str, lines: Iterable[str], column_spec: ColumnSpec) -> None:
        super().__init__(name)
        self.is_streaming = True
        rows = _convert_to_rows(_parse_json_lines(lines, name), name)
        if not (first_rows := list(islice(rows, 1))):
            raise InputError(f"{name}: the input has no rows")
        self._rows = chain(first_rows, rows)
        self.select_columns(column_spec, iter(first_rows))

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        return self._rows


def _parse_json_lines(lines: Iterable[str], table_name: str, first_line_number: int = 1) -> Iterator[Any]:
    for line_number, line in enumerate(lines, first_line_number):
        if line := line.strip(_ROW_SEPARATORS):
            yield _decode_json(line, table_name, line_number)


def _convert_to_rows(values: Iterable[Any], table_name: str) -> NumberedRows:
    """A string becomes {"text": string}. A ValueError from `values` becomes an InputError with the row number."""
    row_count = 0
    try:
        for value in values:
            if not isinstance(value, (dict, str)):
                raise ValueError('a row must be a JSON object such as {"text": "..."}')
            row_count += 1
            yield row_count, {"text": value} if isinstance(value, str) else value
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        cause = _TOO_DEEP_MESSAGE if isinstance(error, RecursionError) else error
        raise InputError(f"{table_name}, row {row_count + 1}: {cause}") from None


def _decode_json(text: str, table_name: str, first_line_number: int) -> Any:
    if len(text) > files.MAX_ROW_CHARACTERS:
        raise ValueError(files.ROW_TOO_LONG_MESSAGE)
    try:
        value, end = _DECODER.raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("extra data after the value", text, len(text) - len(text[end:].lstrip()))
        if "\\u" in text and _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # raises UnicodeEncodeError for an unpaired surrogate
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise InputError(
            f"{table_name}, line {first_line_number + error.lineno - 1}: not valid JSON: {cause}"
        ) from None
    except UnicodeEncodeError:
        raise ValueError("contains an unpaired surrogate (a \\ud800-\\udfff escape); remove it") from None
    except ValueError:  # the integer exceeds sys.get_int_max_str_digits()
        raise ValueError("a number has too many digits; put it in quotes") from None
    may_be_nested = "[" in text or text.find("{", 1) > 0
    if may_be_nested and _exceeds_depth([value], MAX_NESTING_DEPTH + (text[0] == "[")):
        raise ValueError(_TOO_DEEP_MESSAGE)
    return value


def _parse_incrementally(lines: Iterator[str], prefix: str) -> Iterator[Any]:
    """`prefix` is an ijson path: "item" for the elements of an array, "" for concatenated top-level values."""
    import ijson

    values = ijson.sendable_list()
    parser = ijson.items_coro(values, prefix, use_float=True, multiple_values=not prefix)
    pending_size = 0  # characters consumed since the last complete value
    try:
        for line in lines:
            for start in range(0, len(line), _STREAM_BLOCK_CHARACTERS):
                block = line[start : start + _STREAM_BLOCK_CHARACTERS]
                parser.send(block.encode())
                pending_size = 0 if values else pending_size + len(block)
                if pending_size > files.MAX_ROW_CHARACTERS:
                    raise ValueError(f"{files.ROW_TOO_LONG_MESSAGE}; save one object per line")
                if _exceeds_depth(values, MAX_NESTING_DEPTH):
                    raise ValueError(_TOO_DEEP_MESSAGE)
                yield from values
                values.clear()
        parser.close()
    except ijson.JSONError as error:
        yield from values
        hint = "; at this file size, only JSON Lines can contain NaN" if "NaN" in str(error) else ""
        raise ValueError(f"not valid JSON: {str(error).splitlines()[0]}{hint}") from None


def _exceeds_depth(values: list[Any], max_depth: int) -> bool:
    children = [value.values() if type(value) is dict else value for value in values if type(value) in (dict, list)]
    return bool(children) and (max_depth == 0 or _exceeds_depth(list(chain.from_iterable(children)), max_depth - 1))


def _extract_nested_rows(document: Row) -> list[Row] | None:
    """Returns the rows of a table stored in one object: {"data": [rows]}, or column-oriented as pandas writes it."""
    members = list(document.values())
    row_lists = [
        member
        for member in members
        if isinstance(member, list) and member and all(isinstance(row, dict) for row in member)
    ]
    if row_lists:
        return row_lists[0] if len(row_lists) == 1 and not is_chat(row_lists[0]) else None
    if members and all(isinstance(member, dict) for member in members):
        row_labels = dict.fromkeys(label for member in members for label in member)
        return [{name: column.get(label) for name, column in document.items()} for label in row_labels]
    if members and all(isinstance(member, list) and len(member) == len(members[0]) for member in members):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*members, strict=True)]
    return None
