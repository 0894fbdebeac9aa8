"""The serialization behind cache keys and fingerprints.

Cache directory names and checkpoints store these hashes, so the output of `format_literal` must never change.
"""

import xxhash

_PRINTABLE_ASCII = bytes(range(32, 127))


class Verbatim(str):
    """Text that `format_literal` inserts without quotes or escapes."""


def hash_literal(value: object, suffix: bytes = b"") -> str:
    """Returns the 128-bit XXH3 hex digest of `format_literal(value)` followed by `suffix`."""
    return xxhash.xxh3_128_hexdigest(format_literal(value).encode() + suffix)


def format_literal(value: object) -> str:
    """Serializes `value` in Python literal syntax. No class or field name of winsum can enter the result."""
    if type(value) is str:  # fast path: a dataset's fingerprint serializes every cell
        return _quote_string(value)
    if type(value).__module__.startswith("winsum.") and not isinstance(value, Verbatim):
        raise TypeError(f"value has type {type(value).__name__}; convert it to built-in types before hashing")
    match value:
        case Verbatim() | None | int() | float():
            return str(value)
        case list():
            return "[" + ", ".join(map(format_literal, value)) + "]"
        case tuple():
            return "(" + ", ".join(map(format_literal, value)) + "," * (len(value) == 1) + ")"
        case dict():
            items = (f"{format_literal(key)}: {format_literal(item)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
    return repr(value)  # other Arrow cell values (bytes, datetime, Decimal) use their library's constructor syntax


def _quote_string(text: str) -> str:
    quote = '"' if "'" in text and '"' not in text else "'"
    text = text.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n")
    if not text.isprintable():
        remaining_bytes = text.encode(errors="surrogatepass").translate(None, _PRINTABLE_ASCII)
        for character in set(remaining_bytes.decode(errors="surrogatepass")):
            if not character.isprintable():
                text = text.replace(character, character.encode("unicode_escape").decode())
    return quote + text + quote
