"""Column inference: selects the text and summary columns by name, then validates them against sample rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

from winsum.data_tools.formats.cells import is_chat, parse_references, parse_text
from winsum.errors import InputError

ColumnRole = Literal["text", "summary"]
PreferredColumns = tuple[str | None, str | None]  # the text and summary columns that a model was trained on

# A column with one of these names is selected without ambiguity even if a title column exists too.
_EXPLICIT_SUMMARY_NAMES = "summary, summaries, review summary, summary text, highlights"
# In descending priority. "abstract" is the text if there is a title column, and the summary if there is an article.
CONVENTIONAL_NAMES = {
    "text": "text, review text, review body, review content, review, body, article, article text, document, dialogue, "
    "source text, input text, full text, content, story, abstract, description, comment, message, source, src, input, "
    "prompt, news article, stories, conversation",
    "summary": f"{_EXPLICIT_SUMMARY_NAMES}, abstract, review title, review headline, title, headline, subject, "
    "subject line, target text, target, tgt, reference, references, output, completion, response",
}
MAX_COMPARED_NAME_LENGTH = 200  # characters; a cell of a candidate header row can be an entire document
MIN_ROWS_TO_CHECK_EXPECTED = 5  # a smaller sample cannot reject a column named "text" or "summary", or a preferred one
MIN_ROWS_TO_REJECT = 20  # sample size needed to reject a column when no other column could replace it
CHAT_SAMPLE_ROWS = 20
MAX_LABEL_LENGTH = 30  # characters
MAX_SUMMARY_LABEL_COUNT = 8  # a summary column with at most this many distinct short values is categorical
_WORD_PATTERN = re.compile("[A-Za-z]{2}")
_UNPARSABLE_CELL = "{}"


class ColumnNotFoundError(InputError):
    """No column has the requested name or a conventional one."""


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read. A `text` or `summary` of None falls back to `preferred`, then to `CONVENTIONAL_NAMES`."""

    text: str | None = None
    summary: str | None = None
    needs_summary: bool = True
    preferred: PreferredColumns = (None, None)
    fields: tuple[str, ...] = ()  # the columns of a multi-field text
    field_labels: tuple[str, ...] = ()  # the model's names for `fields`; if set, they also fix the field order

    @classmethod
    def from_text_columns(
        cls, text_columns: Sequence[str], model_fields: Sequence[str] | None = None, **options: Any
    ) -> "ColumnSpec":
        """`text_columns` are the values of --text-column. `model_fields` is None if no trained model reads the data."""
        if model_fields is not None and text_columns and len(text_columns) != max(1, len(model_fields)):
            model_input = f"the fields {format_names(model_fields)}" if model_fields else "one text"
            raise InputError(
                f"the model reads {model_input}, so --text-column cannot be given {len(text_columns)} time(s)"
            )
        labels = tuple(model_fields or ())
        is_renamed = sorted(map(_normalize_name, text_columns)) != sorted(map(_normalize_name, labels))
        fields = tuple(text_columns) if text_columns and is_renamed else labels
        if len(fields) < 2:
            return cls(fields[0] if fields else None, **options)
        return cls(fields[-1], fields=fields, field_labels=labels, **options)

    def resolve_fields(
        self, columns: Sequence[str], table_name: str, sample_rows: Sequence[dict[str, Any]]
    ) -> dict[str, str]:
        """Maps each field label to its column. Without `field_labels`, the longest field (the main text) is last."""
        field_columns = [
            ColumnSpec(name, needs_summary=False).resolve_columns(columns, table_name)[0] for name in self.fields
        ]
        if len(set(field_columns)) < len(field_columns):
            raise InputError(f"{table_name}: --text-column names a column twice: {format_names(field_columns)}")
        if not self.field_labels:
            field_columns.sort(
                key=lambda name: (sum(len(_parse_sample_cell(row.get(name), "text")) for row in sample_rows), name)
            )
        return dict(zip(self.field_labels or field_columns, field_columns, strict=True))

    def resolve_columns(
        self, columns: Sequence[str], table_name: str, sample_rows: Sequence[dict[str, Any]] = ()
    ) -> list[str]:
        """Returns the name of the text column, followed by those of the summary columns if `needs_summary`."""
        chat_columns = [
            name for name in columns if any(is_chat(row.get(name)) for row in sample_rows[:CHAT_SAMPLE_ROWS])
        ]
        candidates = self._find_candidates(columns, table_name, chat_columns)
        selected = {role: names[0] for role, names in candidates.items()}
        get_cells = cache(lambda name, role: [_parse_sample_cell(row.get(name), role) for row in sample_rows])
        for role, names in candidates.items():
            # An unparsable cell is reported with its row number when the rows are read.
            if not self._get_requested_name(role) and _UNPARSABLE_CELL not in get_cells(names[0], role):
                available = [name for name in columns if name not in selected.values() or name in chat_columns]
                alternatives = [name for name in available if name != names[0]]
                self._validate_inferred_column(role, names, alternatives, selected, get_cells, table_name)
        if not self.needs_summary:
            return [selected["text"]]
        text, summary = selected.values()
        summary_stem = _strip_numeric_suffix(summary)
        is_single_reference = summary_stem == _strip_numeric_suffix(text) or (
            self.summary and _find_equivalent_names(self.summary, columns)
        )
        numbered_columns = [] if is_single_reference else _find_numbered_columns(summary_stem, columns)
        return [text, *dict.fromkeys([summary, *numbered_columns])]

    def matches_names(self, columns: Sequence[str]) -> bool:
        """Returns whether `columns` has a candidate for each required role, even an ambiguous one."""
        try:
            self._find_candidates(columns, "", [])
        except InputError as error:
            return not isinstance(error, ColumnNotFoundError)
        return True

    def _get_requested_name(self, role: ColumnRole) -> str | None:
        return self.text if role == "text" else self.summary

    def _find_candidates(
        self, columns: Sequence[str], table_name: str, chat_columns: list[str]
    ) -> dict[ColumnRole, list[str]]:
        """Returns the matching columns per role, in descending priority. Only a chat column can have both roles."""
        candidates: dict[ColumnRole, list[str]] = {}
        roles: list[ColumnRole] = ["text", "summary"] if self.needs_summary else ["text"]
        reserved = _find_equivalent_names(self.summary, columns)[:1] if self.summary else []
        for role, preferred_name in zip(roles, self.preferred, strict=False):
            requested_name = self._get_requested_name(role)
            available = [name for name in columns if name not in reserved or name in chat_columns]
            matches = []
            if name := requested_name or preferred_name:
                matches = [name] if name in available else _find_named_columns(name, available, role)
            if requested_name and not matches and _find_equivalent_names(requested_name, reserved):
                raise InputError(f"{table_name}: --text-column and --summary-column both name {reserved[0]!r}")
            if requested_name and len(matches) > 1:
                raise InputError(
                    f"{table_name}: --{role}-column {requested_name} could be {format_names(matches)}; "
                    "pass the exact column name"
                )
            if not (matches or requested_name):
                matches = list(dict.fromkeys(_find_conventional_columns(role, available) + chat_columns))
            if not matches:
                cause = f"no column named {requested_name!r}" if requested_name else f"no {role} column found"
                needs_both_flags = role == "text" and self.needs_summary and not requested_name
                flags = "--text-column and --summary-column" if needs_both_flags else f"--{role}-column"
                raise ColumnNotFoundError(
                    f"{table_name}: {cause}; the columns are {format_names(columns)}; choose with {flags}"
                )
            candidates[role] = matches
            reserved = matches[:1]
        return candidates

    def _validate_inferred_column(
        self,
        role: ColumnRole,
        candidates: list[str],
        alternatives: list[str],
        selected: dict[ColumnRole, str],
        get_cells: Callable[[str, ColumnRole], list[str]],
        table_name: str,
    ) -> None:
        """Raises InputError if the content of `candidates[0]` does not fit `role`, or another candidate fits too."""
        column = candidates[0]
        cells = get_cells(column, role)
        hint = f"choose with --{role}-column"
        is_expected = _normalize_name(column) == role or column in self.preferred
        prose_columns = [name for name in alternatives if not _get_rejection_reason(get_cells(name, role), "text")]
        is_checked = len(cells) >= MIN_ROWS_TO_CHECK_EXPECTED or not is_expected
        reason = _get_rejection_reason(cells, role) if is_checked else None
        if not reason and role == "text":
            embedded_columns = [name for name in prose_columns if _contains_cells(cells, get_cells(name, role))]
            total_length = sum(map(len, cells))
            longer_columns = [name for name in prose_columns if sum(map(len, get_cells(name, role))) > 3 * total_length]
            summary_column = selected.get("summary")
            if (
                embedded_columns
                and summary_column is not None
                and _contains_cells(cells, get_cells(summary_column, "summary"))
            ):
                reason = f"contains the summary, {summary_column!r}, too"
                prose_columns = embedded_columns
            elif longer_columns and _has_short_cells(cells) and not is_expected:
                reason = f"contains labels such as {format_names(cells[:3])}"
                prose_columns = longer_columns
        if reason and (prose_columns or (len(cells) >= MIN_ROWS_TO_REJECT and not is_expected)):
            suggestion = f"; the {role} could be in {format_names(prose_columns)}" if prose_columns else ""
            raise InputError(f"{table_name}: the {role} column {column!r} {reason}{suggestion}; {hint}")
        ambiguous_columns = [
            name
            for name in candidates
            if name in alternatives and not _get_rejection_reason(get_cells(name, role), role)
        ]
        if role == "summary" and _has_explicit_summary_name(column):
            ambiguous_columns = list(filter(_has_explicit_summary_name, ambiguous_columns))
        if ambiguous_columns:
            names = format_names([column, *ambiguous_columns])
            raise InputError(f"{table_name}: the {role} could be in any of the columns {names}; {hint}")


def format_names(names: Sequence[str], max_count: int = 40) -> str:
    """Formats at most `max_count` quoted names for a message."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(repr(name[:60]) for name in names[:max_count]) + suffix


def _find_conventional_columns(role: ColumnRole, columns: Sequence[str]) -> list[str]:
    names = CONVENTIONAL_NAMES[role].split(", ")
    plurals = [f"{name}s" for name in names]
    return [column for name in names + plurals for column in _find_named_columns(name, columns, role)]


def _find_named_columns(name: str, columns: Sequence[str], role: ColumnRole) -> list[str]:
    """For the summary role, `name` also matches the first numbered column: "summary" matches "summary1"."""
    return _find_equivalent_names(name, columns) or (
        _find_numbered_columns(name, columns)[:1] if role == "summary" else []
    )


def _find_numbered_columns(stem: str, columns: Sequence[str]) -> list[str]:
    stem = _normalize_name(stem)
    return [column for column in columns if stem and _strip_numeric_suffix(column) == stem != _normalize_name(column)]


def _has_explicit_summary_name(column: str) -> bool:
    return bool(_find_equivalent_names(_strip_numeric_suffix(column), _EXPLICIT_SUMMARY_NAMES.split(", ")))


def _find_equivalent_names(name: str, columns: Sequence[str]) -> list[str]:
    normalized_name = _normalize_name(name)
    return [column for column in columns if _normalize_name(column) == normalized_name]


def _strip_numeric_suffix(name: str) -> str:
    return _normalize_name(name).rstrip("0123456789")


@lru_cache(1024)
def _normalize_name(name: str) -> str:
    """Maps "Review Text", "reviewText" and "review_text" to "reviewtext"."""
    return "".join(filter(str.isalnum, name[:MAX_COMPARED_NAME_LENGTH].casefold())) or name


def _parse_sample_cell(cell: Any, role: ColumnRole) -> str:
    try:
        return (parse_text(cell) if role == "text" else " ".join(parse_references(cell))).strip()
    except ValueError:
        return _UNPARSABLE_CELL


def _get_rejection_reason(cells: list[str], role: ColumnRole) -> str | None:
    """Returns why `cells` do not fit `role`, or None. Summaries may be single words, and may repeat more than texts."""
    non_empty = [cell for cell in cells if cell]
    if 2 * len(non_empty) < len(cells):
        return f"is empty in {len(cells) - len(non_empty):,} of the first {len(cells):,} rows"
    distinct = list(dict.fromkeys(non_empty))
    if role == "text":
        has_only_identifiers = all(
            value.isascii() and not (len(value.split()) > 1 and _WORD_PATTERN.search(value)) for value in distinct
        )
        is_categorical = 2 * len(distinct) <= len(non_empty) and (_has_short_cells(non_empty) or len(distinct) == 1)
    else:
        has_only_identifiers = not any(character.isalpha() for value in distinct for character in value)
        max_distinct_count = min(MAX_SUMMARY_LABEL_COUNT, len(non_empty) / 4)
        is_categorical = _has_short_cells(non_empty) and len(distinct) <= max_distinct_count
    if distinct and (has_only_identifiers or is_categorical):
        return f"contains labels such as {format_names(distinct[:3])}"
    return None


def _has_short_cells(cells: list[str]) -> bool:
    """Returns whether more than half of `cells` have at most `MAX_LABEL_LENGTH` characters."""
    return 2 * sum(len(cell) <= MAX_LABEL_LENGTH for cell in cells) > len(cells)


def _contains_cells(outer_cells: list[str], inner_cells: list[str]) -> bool:
    """Returns whether the inner cell is a non-empty substring of the outer cell in more than half of the rows."""
    match_count = sum(bool(inner) and inner in outer for outer, inner in zip(outer_cells, inner_cells, strict=True))
    return 2 * match_count > len(outer_cells)
