"""Converts a cell value (scalar, list or chat) to a text or to reference summaries."""

from typing import Any

from winsum.modeling.text.fields import format_cell

# Values that a spreadsheet saves, in any file format, for a formula that failed.
_SPREADSHEET_ERRORS = {
    "#N/A",
    "#NAME?",
    "#VALUE!",
    "#REF!",
    "#DIV/0!",
    "#NUM!",
    "#NULL!",
    "#SPILL!",
    "#CALC!",
    "#ERROR!",
}
_MAX_ERROR_LENGTH = max(map(len, _SPREADSHEET_ERRORS))  # longer cells skip the set lookup, which would hash them
_CHAT_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_CHAT_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


def parse_text(cell: Any) -> str:
    """A list is either the sentences of one text or a chat. Raises ValueError if `cell` cannot be converted."""
    if isinstance(cell, str):
        return "" if len(cell) <= _MAX_ERROR_LENGTH and cell in _SPREADSHEET_ERRORS else cell
    if isinstance(cell, list):
        return _extract_turn(cell, "user") if is_chat(cell) else " ".join(map(parse_text, cell))
    if isinstance(cell, dict):
        raise ValueError("the value is a JSON object")
    return cell.decode() if isinstance(cell, bytes) else format_cell(cell)


def parse_references(cell: Any) -> list[str]:
    """Returns one reference summary per list item, one for a scalar or a chat, and none for an empty cell."""
    if not isinstance(cell, list):
        return [text] if (text := parse_text(cell)) else []
    texts = [_extract_turn(cell, "assistant")] if is_chat(cell) else map(parse_text, cell)
    return [text for text in texts if text]


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(turn, dict) and _get_role(turn) for turn in cell)


def _get_role(turn: dict[str, Any]) -> str | None:
    return _CHAT_ROLES.get(format_cell(turn.get("role") or turn.get("from")).lower())


def _extract_turn(chat: list[dict[str, Any]], role: str) -> str:
    """Returns the content of the only turn of `role`. Accepts the OpenAI and ShareGPT message formats."""
    contents = [turn.get("content", turn.get("value")) for turn in chat if _get_role(turn) == role]
    if len(contents) > 1:
        raise ValueError(f"the chat has {len(contents)} turns of the {role}; expected one exchange per row")
    parts = contents[0] if contents and isinstance(contents[0], list) else contents
    return parse_text([part.get("text", part) if isinstance(part, dict) else part for part in parts])
