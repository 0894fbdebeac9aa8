"""Input and output settings of `summarize` and `label`. Separate from the jobs, so that --help imports no torch."""

import os
from dataclasses import dataclass
from typing import Literal

from winsum.data_tools.settings import OutputFormat, ReadSettings
from winsum.errors import InputError
from winsum.settings import Precision, define_setting

InputFormat = Literal["lines", "csv", "tsv", "json", "jsonl", "parquet", "xlsx"]


@dataclass(frozen=True)
class FileSettings(ReadSettings):
    input: str | None = define_setting(None, "a table, or a file with one text per line; by default standard input")
    input_format: InputFormat | None = define_setting(None, "by default inferred from the extension, else lines")
    output: str | None = define_setting(None, "output file; by default standard output")
    output_format: OutputFormat | None = define_setting(
        None, "by default inferred from the extension, else jsonl; txt contains only the summaries"
    )


@dataclass(frozen=True)
class LabelSettings(FileSettings):
    """Input and output"""

    label_column: str = define_setting("summary", "name of the added column")
    examples: str | None = define_setting(
        None, "gold pairs: fine-tuning data for a small teacher, or few-shot examples for a chat model"
    )
    summary_column: str | None = define_setting(None, "summary column of --examples; by default detected by its name")


@dataclass(frozen=True)
class SummarizeSettings(FileSettings):
    """Input and output"""

    model: str | None = define_setting(None, "a model directory such as DIR/model, or a name on the Hugging Face Hub")
    text: str | None = define_setting(
        None, "one text to summarize, or a JSON object of fields; also accepted as a positional argument"
    )
    prediction_column: str = define_setting("prediction", "name of the added column")
    scores: bool = define_setting(False, "add each summary's score, confidence and flags")
    device: str | None = define_setting(None, "cpu, cuda or cuda:N; by default a GPU if one is available")
    precision: Precision = define_setting("auto", "floating-point precision")
    cuda_graphs: bool | None = define_setting(
        None, "run beam search with CUDA graphs; by default enabled for large inputs on a GPU"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise InputError("--model is required: the model directory of a training run, such as DIR/model")
        if self.text is not None and self.input is not None:
            raise InputError(f"pass a text or --input {self.input}, not both")
        if self.text and os.path.isfile(self.text):
            raise InputError(f"{self.text} is a file; to summarize its content, pass it with --input")
        if not self.prediction_column.strip():
            raise InputError(f"--prediction-column {self.prediction_column!r} cannot be blank")
