"""Stored names of the teacher directory. Changing a value or a field order orphans existing labels and caches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import regex

LABELS_FILE = "labels.jsonl"
TEST_FILE = "test.jsonl"
METADATA_FILE = "facts.json"  # written last, so its presence marks labelling as complete
TEXTS_FILE = "texts.jsonl"
CACHE_FILE_PREFIX = "replies-"
FINE_TUNED_PREFIX = "tuned-"  # followed by the step count

# The default templates as they appear in the cache key.
SEQ2SEQ_TEMPLATE = "Summarize: {text}"
CHAT_KEY_TEMPLATE = "Summarize this text in {length_hint}. Reply with the summary alone.\n\n{{text}}"
# Prefixes the inputs of a sequence-to-sequence model that needs its generation_config or takes no task prefix. Cached
# replies without it were decoded incorrectly for such a model.
CONFIGURED_DECODING_PREFIX = "\0"

# The word counts of gold summaries select the few-shot examples and the length hint, which are in the cache key. This
# segmentation is therefore independent of the student's.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_KEY_WORD_PATTERN = regex.compile(
    rf"(?V1)(?(DEFINE)(?<letter>[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED_SCRIPTS}]])(?<possessive>['’][sS](?!(?&letter))))"
    r"(?:(?&letter)+(?:(?:_+|(?<=\d)[.,:/](?=\d)|(?<=\d)-|-(?=\d)|(?!(?&possessive))['’])(?&letter)+)*|(?&possessive)"
    r"|\.+|!+|\?+|-+|=+|\*+|\p{Regional_Indicator}{1,2}|(?! )\X)"
)

# Keys of a row in LABELS_FILE.
TEXT_KEY = "text"
SUMMARY_KEY = "summary"

# In METADATA_FILE, REQUEST_KEY holds the corpus key (DATA_KEY) and the settings that determine the labels.
REQUEST_KEY = "asked"
DATA_KEY = "data"
ERROR_COUNTS_KEY = "left_out"
LABEL_SETTING_NAMES = ("teacher", "teacher_prompt", "teacher_rows", "teacher_steps", "teacher_max_tokens")

# Values of Reply.error.
EMPTY = "empty"
REFUSED = "refused"
TRUNCATED = "cut"
REJECTED = "rejected by the server"
FAILED = "failed"
BLANK_TEXT = "blank text"
UNKNOWN_CHARACTERS = "with characters that the teacher cannot write"


class Reply(NamedTuple):
    """The teacher's output for one text. `summary` is empty if `error` is set."""

    summary: str
    error: str | None = None


ReplyCallback = Callable[[str, Reply], None]  # called with (teacher input, reply) as each reply arrives


class TimedReply(NamedTuple):
    """The record of the response cache, stored as an array."""

    reply: Reply
    elapsed_seconds: float  # since the previous reply on the same rank


class LabelMetadata(msgspec.Struct):
    """The content of METADATA_FILE. All keys but REQUEST_KEY also appear under "teacher" in report.json."""

    request: dict[str, Any] = msgspec.field(name=REQUEST_KEY)
    teacher_name: str = msgspec.field(name="name")
    fine_tuning_steps: int = msgspec.field(name="tuned_steps")
    few_shot_count: int = msgspec.field(name="examples_shown")
    labelled_count: int = msgspec.field(name="labelled")
    error_counts: dict[str, int] = msgspec.field(name=ERROR_COUNTS_KEY)
    texts_per_second: float = msgspec.field(name="texts_per_second")


def split_key_words(text: str) -> list[str]:
    """Returns the lowercased words of `text`. Each grapheme of a script without spaces is one word."""
    return [match[0] for match in _KEY_WORD_PATTERN.finditer(text.lower()) if match[0][0].isalnum()]
