"""Settings for reading input files and preparing the corpus. Does not import torch."""

import io
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from winsum.errors import InputError
from winsum.settings import SequenceLength, define_setting

OutputFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "txt"]


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """Parsing options that cannot always be inferred from the file."""

    text_column: str | list[str] | None = define_setting(
        None, "name of the text column (default: inferred); repeat for several fields, such as a rating and a review"
    )
    encoding: str = define_setting("utf-8", "character encoding of text files, such as cp1252 or utf-16")
    header_row: Annotated[int, Meta(ge=0, le=1000)] | None = define_setting(
        None,
        "1-based index of the header row (default: the first row that is as wide as the table); "
        "0 if there is none, which names the columns column_1, column_2, ...",
    )
    quoting: Literal["auto", "csv", "none"] = define_setting(
        "auto", "csv: quotes enclose cells; none: quotes are literal"
    )

    @property
    def text_columns(self) -> list[str]:
        return [self.text_column] if isinstance(self.text_column, str) else self.text_column or []

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown; common values are cp1252 and utf-16") from None


@dataclass(frozen=True, kw_only=True)
class PairSettings(ReadSettings):
    """Parsing options for files that also contain summaries."""

    summary_column: str | None = define_setting(None, "name of the summary column (default: inferred)")
    join_lists: bool = define_setting(
        False, "join a list in the summary column into one summary instead of several references"
    )


@dataclass(frozen=True)
class DataSettings(PairSettings):
    """Data"""

    data: str | None = define_setting(
        None, "a file, a directory of train/validation/test files or a Hub dataset (default: synthetic reviews)"
    )
    unlabelled: str | None = define_setting(
        None, "texts without summaries; rows of --data with an empty summary are added to them"
    )
    teacher_labels: str | None = define_setting(
        None, "model-labelled pairs, as `winsum label` writes them; they get a lower loss weight"
    )
    label_column: str | None = define_setting(None, "name of the summary column of --teacher-labels (default: summary)")
    validation_data: str | None = define_setting(None, "the validation split (default: taken from --data)")
    test_data: str | None = define_setting(None, "the test split (default: taken from --data)")
    vocabulary: Literal["subword", "word"] = define_setting("subword", "tokenization unit")
    vocab_size: Annotated[int, Meta(ge=300, le=500_000)] | None = define_setting(
        None, "maximum number of tokens in the vocabulary (default: scaled to the corpus size)"
    )
    max_source_length: SequenceLength | None = define_setting(
        None, "texts are truncated to this many tokens (default: the 95th percentile, from 200 to 800)"
    )
    max_summary_length: SequenceLength | None = define_setting(
        None, "training summaries are truncated to this many tokens (default: the 99.5th percentile, from 16 to 256)"
    )
    cache_dir: str | None = define_setting(
        None, "directory for tokenized data (default: $WINSUM_CACHE or ~/.cache/winsum)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_synthetic and (self.validation_data or self.test_data):
            raise InputError("--validation-data and --test-data need --data, the rows to train on")

    @property
    def is_synthetic(self) -> bool:
        return self.data is None and not (self.unlabelled or self.teacher_labels)
