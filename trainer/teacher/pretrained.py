"""Loading a Hugging Face model and tokenizing its inputs. Remote code is never executed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from winsum.errors import InputError
from winsum.trainer.settings.teacher import TEXT_PLACEHOLDER, TeacherSettings
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.restoration import UNKNOWN_MARKER

_MIN_TEXT_TOKENS = 16
_MAX_TEXT_TOKENS = 1024
_TOKEN_MARGIN = 8  # a truncated text can tokenize differently inside the prompt template
# The fields of a generation_config that affect deterministic decoding, with the values that disable them.
_NEUTRAL_DECODING_OPTIONS: dict[str, Any] = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "forced_bos_token_id": None,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "exponential_decay_length_penalty": None,
}


def is_plain_greedy(generation_config: Any) -> bool:
    """Returns whether `generation_config`, without sampling, selects the most probable token at each step."""
    return all(
        getattr(generation_config, name, None) in (None, neutral_value)
        for name, neutral_value in _NEUTRAL_DECODING_OPTIONS.items()
    )


class PretrainedTeacher:
    """The config and tokenizer of a sequence-to-sequence or chat model. `load_model` loads the weights."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.name = str(path) if path.is_dir() else name
        with self._convert_load_errors():
            self.config: Any = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            try:
                self.generation_config: Any = transformers.GenerationConfig.from_pretrained(self.name)
            except OSError:  # older models store these fields in config.json
                config_fields, _ = transformers.PretrainedConfig.get_config_dict(self.name)
                self.generation_config = transformers.GenerationConfig.from_model_config(config_fields)
        self.is_chat = not self.config.is_encoder_decoder
        # The T5 family is trained with task prefixes. BART and Pegasus copy a prefix into the summary.
        self.supports_instructions = self.is_chat or "t5" in self.config.model_type
        self.needs_configured_decoding = not self.is_chat and not (
            self.supports_instructions and is_plain_greedy(self.generation_config)
        )
        self._is_unknown_by_character: dict[str, bool] = {}
        if self.is_chat and not self.tokenizer.chat_template:
            raise InputError(f"--teacher {name} is neither a sequence-to-sequence model nor a chat model")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "left" if self.is_chat else "right"

    def load_model(self, dtype: torch.dtype) -> Any:
        model_class = transformers.AutoModelForCausalLM if self.is_chat else transformers.AutoModelForSeq2SeqLM
        with self._convert_load_errors():
            return model_class.from_pretrained(self.name, dtype=dtype, trust_remote_code=False)

    def adapt_prompt(self, prompt: Prompt, settings: TeacherSettings) -> Prompt:
        """Returns `prompt` with this model's defaults for the template and max_tokens, unless `settings` sets them."""
        if not (self.supports_instructions or settings.teacher_prompt):
            prompt = replace(prompt, template=TEXT_PLACEHOLDER)
        config = self.generation_config
        if not (self.is_chat or settings.teacher_max_tokens or is_plain_greedy(config)):
            configured_tokens = config.max_new_tokens or config.max_length or 0
            prompt = replace(prompt, max_tokens=max(prompt.max_tokens, configured_tokens))
        return prompt

    def encode_inputs(self, prompt: Prompt, inputs: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of `prompt` applied to each input. Truncation shortens the text, never the template."""
        split_inputs = list(map(prompt.split_input, inputs))
        budgets = {lines: self._compute_token_budget(prompt, lines) for lines in {lines for lines, _ in split_inputs}}
        encoded = self.tokenizer(
            [text for _, text in split_inputs], add_special_tokens=False, truncation=True, max_length=_MAX_TEXT_TOKENS
        )
        input_ids = []
        for (value_lines, text), token_ids in zip(split_inputs, encoded.input_ids, strict=True):
            token_budget = budgets[value_lines]
            fitted_text = self.tokenizer.decode(token_ids[:token_budget]) if len(token_ids) >= token_budget else text
            input_ids.append(self._encode_input(prompt, value_lines + fitted_text))
        return input_ids

    def decode_completion(self, token_ids: Sequence[int]) -> str:
        """Omits special tokens, except the unknown token, which becomes UNKNOWN_MARKER."""
        tokenizer = self.tokenizer
        if tokenizer.unk_token_id not in token_ids:
            return tokenizer.decode(token_ids, skip_special_tokens=True)
        skipped_ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        completion = tokenizer.decode([token_id for token_id in token_ids if token_id not in skipped_ids])
        return completion.replace(tokenizer.unk_token, UNKNOWN_MARKER)

    def find_unknown_characters(self, text: str) -> set[str]:
        """Returns the characters of `text` that the vocabulary lacks."""
        characters = set(text)
        for character in characters - self._is_unknown_by_character.keys():
            is_basic = character.isspace() or (character.isascii() and character.isalnum())
            token_ids = [] if is_basic else self.tokenizer(character, add_special_tokens=False).input_ids
            self._is_unknown_by_character[character] = self.tokenizer.unk_token_id in token_ids
        return set(filter(self._is_unknown_by_character.get, characters))

    def _compute_token_budget(self, prompt: Prompt, value_lines: str) -> int:
        max_positions = getattr(self.config, "max_position_embeddings", None) or 1 << 30
        context_length = min(self.tokenizer.model_max_length, max_positions)
        reply_tokens = prompt.max_tokens if self.is_chat else 0
        token_budget = context_length - len(self._encode_input(prompt, value_lines)) - reply_tokens - _TOKEN_MARGIN
        if token_budget < _MIN_TEXT_TOKENS:
            raise InputError(
                f"{self.name} has {token_budget} input tokens left (minimum {_MIN_TEXT_TOKENS}); "
                "shorten --teacher-prompt or lower --teacher-max-tokens"
            )
        return min(token_budget, _MAX_TEXT_TOKENS)

    def _encode_input(self, prompt: Prompt, text: str) -> list[int]:
        if not self.is_chat:
            return self.tokenizer(prompt.format_input(text)).input_ids
        return self.tokenizer.apply_chat_template(
            prompt.build_messages(text), add_generation_prompt=True, return_dict=True, enable_thinking=False
        )["input_ids"]

    @contextmanager
    def _convert_load_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = "it requires remote code, which is never executed" if "remote_code" in str(error) else str(error)
            raise InputError(f"--teacher {self.name} cannot be loaded: {' '.join(cause.split())[:300]}") from None
