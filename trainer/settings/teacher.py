"""Settings that select the teacher model and configure its requests. Imports no torch."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from winsum.errors import InputError
from winsum.settings import NonNegativeInt, PositiveInt, define_setting, format_flag

API_KEY_VARIABLE = "WINSUM_TEACHER_API_KEY"
OPENAI_API_KEY_VARIABLE = "OPENAI_API_KEY"  # sent only to OpenAI's host
TEXT_PLACEHOLDER = "{text}"
# {name} is a placeholder and {{name}} is a literal {name}. Other braces, as in a JSON example, are literal.
_PLACEHOLDER_NAME = r"""\w[^{}"':,\n]*"""
PLACEHOLDER_PATTERN = re.compile(
    rf"\{{(?P<escaped>\{{(?!text\}}){_PLACEHOLDER_NAME}\}})\}}|\{{(?P<name>{_PLACEHOLDER_NAME})\}}"
)
MAX_REPLY_TOKENS = 32768


def find_prompt_columns(template: str | None) -> list[str]:
    """Returns the distinct placeholder names in `template`, except "text"."""
    names = (match["name"] for match in PLACEHOLDER_PATTERN.finditer(template or ""))
    return [name for name in dict.fromkeys(names) if name not in (None, "text")]


@dataclass(frozen=True)
class TeacherSettings:
    """Teacher"""

    teacher: str | None = define_setting(
        None, "name or directory of a Hugging Face model; with --teacher-url, the model name at that endpoint"
    )
    teacher_url: str | None = define_setting(
        None,
        f"an OpenAI-compatible endpoint, such as http://localhost:8000/v1; its API key is ${API_KEY_VARIABLE}, "
        f"or ${OPENAI_API_KEY_VARIABLE} for OpenAI's host",
    )
    teacher_prompt: str | None = define_setting(
        None, f"prompt template; {TEXT_PLACEHOLDER} is replaced by each text, and {{COLUMN}} by that column's value"
    )
    teacher_rows: PositiveInt | None = define_setting(None, "maximum number of texts that the teacher labels")
    teacher_steps: NonNegativeInt | None = define_setting(
        None, "fine-tuning steps of a sequence-to-sequence teacher on the gold pairs; by default up to a few minutes"
    )
    teacher_max_tokens: Annotated[int, Meta(ge=1, le=MAX_REPLY_TOKENS)] | None = define_setting(
        None, "maximum tokens per reply; a truncated reply is skipped; by default derived from the gold pairs, else 128"
    )
    teacher_concurrency: Annotated[int, Meta(ge=1, le=256)] = define_setting(8, "concurrent requests per rank")
    teacher_timeout: Annotated[float, Meta(gt=0, le=3600)] = define_setting(120.0, "request timeout in seconds")
    teacher_retries: Annotated[int, Meta(ge=0, le=50)] = define_setting(
        6, "maximum retries after a timeout, HTTP 429 or 5xx, with exponential retry backoff"
    )

    def __post_init__(self) -> None:
        for name in ("teacher_url", "teacher_prompt", "teacher_rows", "teacher_steps"):
            if getattr(self, name) is not None and not self.teacher:
                raise InputError(f"{format_flag(name)} requires --teacher, the model name")
        if self.teacher_prompt is not None and TEXT_PLACEHOLDER not in self.teacher_prompt:
            raise InputError(f"--teacher-prompt {self.teacher_prompt!r} must contain {TEXT_PLACEHOLDER}")
        if self.teacher_url is not None:
            url = urlsplit(self.teacher_url)
            # Settings are saved with the run, so teacher_url must contain no secret. The error omits its value.
            if url.username or url.password or url.query:
                raise InputError(
                    f"--teacher-url must contain no password or query string; set the API key in {API_KEY_VARIABLE}"
                )
            if url.scheme not in ("http", "https") or not url.hostname:
                raise InputError(
                    f"--teacher-url {self.teacher_url} must be an HTTP(S) URL, such as http://localhost:8000/v1"
                )

    @property
    def public_name(self) -> str:
        """`teacher` without its local parent directories, for the report and the model card."""
        path = Path(str(self.teacher)).expanduser()
        return path.resolve().name if path.is_absolute() or path.exists() else str(self.teacher)

    def check_dependencies(self) -> None:
        """Raises InputError if the package that runs this teacher is not installed."""
        package = "openai" if self.teacher_url else "transformers"
        if not importlib.util.find_spec(package):
            raise InputError(
                f"--teacher {self.teacher} requires {package}: install the teacher extra, pip install '.[teacher]'"
            )
