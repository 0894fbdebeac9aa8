"""Prompt construction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import mean, median

import regex

from winsum.trainer.settings.teacher import PLACEHOLDER_PATTERN, TEXT_PLACEHOLDER, TeacherSettings, find_prompt_columns
from winsum.trainer.teacher.schema import CHAT_KEY_TEMPLATE, SEQ2SEQ_TEMPLATE, UNSPACED_SCRIPTS, split_key_words

Pair = tuple[str, str]  # (teacher input, summary)

_FEW_SHOT_COUNT = 4
_MAX_FEW_SHOT_CHARACTERS = 1500
_MAX_TEXT_CHARACTERS = 12_000  # well above the student's max_source_length
_DEFAULT_MAX_TOKENS = 128
_LANGUAGE_SAMPLE_COUNT = 200
_MIN_MONOLINGUAL_OVERLAP = 0.1  # mean fraction of a summary's words that occur in its text
_UNSPACED_PATTERN = regex.compile(f"[{UNSPACED_SCRIPTS}]")


@dataclass(frozen=True)
class Prompt:
    """Formats teacher inputs. An input is one line per entry of `columns`, with its value, followed by the text."""

    template: str
    key_template: str  # replaces `template` in the cache key, so that rewording a default keeps the cached replies
    few_shot_examples: tuple[Pair, ...]  # empty unless the teacher is a chat model
    max_tokens: int

    @classmethod
    def from_settings(cls, settings: TeacherSettings, pairs: Sequence[Pair], is_chat: bool) -> "Prompt":
        """Derives the default template, the few-shot examples and the default max_tokens from the gold `pairs`."""
        word_counts = sorted(len(split_key_words(summary)) for _, summary in pairs)
        template = key_template = SEQ2SEQ_TEMPLATE
        examples: list[Pair] = []
        if is_chat:
            median_word_count = max(1, round(median(word_counts))) if pairs else 0
            length_hint = f"about {median_word_count} words" if pairs else "one short sentence"
            key_template = CHAT_KEY_TEMPLATE.format(length_hint=length_hint)
            template = _build_chat_template(pairs, length_hint)
            # Prefer short texts, which cost fewer tokens, then summaries near median_word_count, which set the length.
            examples = sorted(
                pairs,
                key=lambda pair: (
                    len(pair[0]) > _MAX_FEW_SHOT_CHARACTERS,
                    abs(len(split_key_words(pair[1])) - median_word_count),
                ),
            )
        default_max_tokens = 2 * word_counts[len(word_counts) * 99 // 100] + 16 if pairs else _DEFAULT_MAX_TOKENS
        return cls(
            settings.teacher_prompt or template,
            settings.teacher_prompt or key_template,
            tuple(examples[:_FEW_SHOT_COUNT]),
            settings.teacher_max_tokens or default_max_tokens,
        )

    @cached_property
    def columns(self) -> list[str]:
        return find_prompt_columns(self.template)

    def split_input(self, teacher_input: str) -> tuple[str, str]:
        """Returns the lines of column values, including the last newline, and the text."""
        text = teacher_input.split("\n", len(self.columns))[-1]
        return teacher_input.removesuffix(text), text

    def format_input(self, teacher_input: str, max_characters: int = _MAX_TEXT_CHARACTERS) -> str:
        """Substitutes in one pass, so braces in a text or a value are never interpreted."""
        *column_values, text = teacher_input.split("\n", len(self.columns))
        values = dict(zip(self.columns, column_values, strict=True)) | {"text": text[:max_characters]}
        return PLACEHOLDER_PATTERN.sub(lambda match: match["escaped"] or values[match["name"]], self.template)

    def build_messages(self, teacher_input: str) -> list[dict[str, str]]:
        """Returns chat messages: a user turn and an assistant turn for each few-shot example, then `teacher_input`."""
        messages = []
        for example_input, example_summary in self.few_shot_examples:
            messages.append({"role": "user", "content": self.format_input(example_input, _MAX_FEW_SHOT_CHARACTERS)})
            messages.append({"role": "assistant", "content": example_summary})
        return [*messages, {"role": "user", "content": self.format_input(teacher_input)}]


def _build_chat_template(pairs: Sequence[Pair], length_hint: str) -> str:
    """Replaces `length_hint` by a character count if most gold summaries are in a script without spaces."""
    summaries = [summary for _, summary in pairs]
    unspaced_count = sum(3 * len(_UNSPACED_PATTERN.findall(summary)) > len(summary) for summary in summaries)
    if 2 * unspaced_count > len(summaries):
        length_hint = f"about {round(median(map(len, summaries)))} characters"
    overlaps = [
        mean(word in text_words for word in summary_words)
        for text, summary in pairs[:_LANGUAGE_SAMPLE_COUNT]
        if (summary_words := split_key_words(summary)) and (text_words := set(split_key_words(text)))
    ]
    is_cross_lingual = overlaps and mean(overlaps) < _MIN_MONOLINGUAL_OVERLAP
    language_source = "the example summaries" if is_cross_lingual else "the text"
    return (
        f"Summarize this text in {length_hint}, in the same language as {language_source}. "
        f"Reply with the summary alone, as plain text.\n\n{TEXT_PLACEHOLDER}"
    )
