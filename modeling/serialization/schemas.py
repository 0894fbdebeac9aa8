"""The schemas of `config.json` and `lexicon.json`. Imports no torch.

Every stored key is spelled out with `field(name=...)`, so renaming an attribute does not change the format. The
exceptions are the fields of `ModelSettings` and `SearchSettings`, which are public flags and are stored by name.
"""

import dataclasses
import json
from typing import Any

import msgspec
from msgspec import Struct, field

from winsum.modeling.search.confidence import Calibration
from winsum.modeling.settings import ModelSettings, SearchSettings
from winsum.modeling.text.lexicon import Lexicon
from winsum.settings import SequenceLength

MODEL_FORMAT_VERSION = 4
FORMAT_VERSION_KEY = "format_version"


class CalibrationSchema(Struct, frozen=True):
    slope: float = field(name="slope")
    intercept: float = field(name="intercept")


class ModelConfig(Struct, frozen=True):
    """`config.json`. Fields that were added after format 1 have defaults."""

    format_version: int = field(name=FORMAT_VERSION_KEY)
    model_settings: ModelSettings = field(name="model")
    search_settings: SearchSettings = field(name="search")
    max_source_length: SequenceLength = field(name="max_source_length")
    tokenizer_sha256: str = field(name="tokenizer_sha256")
    lexicon_sha256: str | None = field(name="lexicon_sha256", default=None)
    calibration: CalibrationSchema | None = field(name="calibration", default=None)
    text_column: str | None = field(name="text_column", default=None)
    summary_column: str | None = field(name="summary_column", default=None)
    fields: list[str] = field(name="fields", default_factory=list)
    # The SHA-256 of each exported file by name. None unless the model is an ONNX export, which has no weights file.
    export_checksums: dict[str, str] | None = field(name="exported", default=None)

    @property
    def columns(self) -> tuple[str | None, str | None]:
        return self.text_column, self.summary_column


class LexiconSchema(Struct, frozen=True):
    """`lexicon.json`. The attributes are those of `Lexicon`; their order is part of the file's checksum."""

    words: list[str] = field(name="words", default_factory=list)
    names: list[str] = field(name="names", default_factory=list)
    preserves_case: bool = field(name="keeps_case", default=True)
    has_sentence_summaries: bool = field(name="sentences", default=False)
    has_line_breaks: bool = field(name="line_breaks", default=True)
    median_summary_words: int = field(name="summary_words", default=1)
    min_source_words: int = field(name="fewest_words", default=0)
    max_unknown_fraction: float = field(name="most_unknown", default=1.0)


def to_schema[Schema: Struct](value: Any, schema: type[Schema]) -> Schema:
    """Copies the attributes of `value` into `schema`. Raises `AttributeError` if one was renamed on one side only."""
    return schema(*(getattr(value, name) for name in schema.__struct_fields__))


def encode_config(config: ModelConfig) -> bytes:
    # msgspec.to_builtins would omit the settings that msgspec.convert left at their defaults; asdict writes them all.
    document = {entry.encode_name: getattr(config, entry.name) for entry in msgspec.structs.fields(config)}
    return json.dumps(document, indent=2, default=_convert_to_dict).encode()


def encode_lexicon(lexicon: Lexicon) -> bytes:
    return msgspec.json.encode(to_schema(lexicon, LexiconSchema))


def decode_lexicon(content: bytes) -> Lexicon:
    return Lexicon(**msgspec.structs.asdict(msgspec.json.decode(content, type=LexiconSchema)))


def format_hash_input(value: SearchSettings | Lexicon | Calibration) -> str:
    """Formats `value` as `Type(key=value, ...)` with its stored keys. Cache keys hash this string, so it is fixed."""
    match value:
        case Lexicon():
            type_name = "Lexicon"
            stored_values = msgspec.to_builtins(to_schema(value, LexiconSchema))
        case Calibration():
            type_name = "Calibration"
            stored_values = msgspec.to_builtins(to_schema(value, CalibrationSchema))
        case SearchSettings():
            type_name = "SearchSettings"
            stored_values = dataclasses.asdict(value)
    return f"{type_name}({', '.join(f'{key}={item!r}' for key, item in stored_values.items())})"


def _convert_to_dict(value: Any) -> dict[str, Any]:
    return msgspec.to_builtins(value) if isinstance(value, Struct) else dataclasses.asdict(value)
