"""Migration of old model and checkpoint formats to the current ones. Imports no torch.

Models and checkpoints have had the same format versions:

1. No lexicon, calibration, copy features or spacing parameters. Tokens include their spacing and punctuation.
2. Adds those, and the document vector (`gist`). Selects the best checkpoint by a different score.
3. Adds length conditioning (`length_control`) and multi-field inputs.
4. Segments unspaced scripts into words instead of characters, and keeps joiners and number separators inside words.

Tensors are keyed by their stored names here; see `parameter_names.py`.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import regex
import sentencepiece

from winsum.modeling.serialization.schemas import ModelConfig
from winsum.modeling.settings import ModelSettings
from winsum.modeling.text.casing import CASE_MARKERS, LOWER, TITLE, UPPER, insert_case_markers
from winsum.modeling.text.cleaning import TAG_PATTERN, clean_text, get_tag_replacement
from winsum.modeling.text.token_ids import FIRST_CASE_MARKER_ID, FORM_COUNT, PAD_ID, UNKNOWN_ID
from winsum.modeling.text.tokenizer import (
    LINE_BREAK_MARKER,
    NO_SPACE_MARKER,
    PAD_TOKEN,
    PackedIds,
    Tokenizer,
    add_word_prefix,
)
from winsum.modeling.text.words import SYMBOL, UNSPACED_SCRIPTS, WORD_PATTERN, is_unspaced
from winsum.settings import build_settings

if TYPE_CHECKING:
    from torch import Tensor

# Set in a migrated checkpoint's progress if its best score is not comparable with current ones. Never stored.
RESCORE_BEST_KEY = "rescore_best_weights"

_FIRST_VERSION_BY_FEATURE = {"gist": 2, "length_control": 3}
_COPY_CUE_COUNT = 4  # as of format 2
_DISABLED_LOGIT = -30.0
_FORMAT_1_WORD = re.compile(r"( ?)(\w+|[^\w ])")
_FORMAT_3_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]"
_FORMAT_3_POSSESSIVE = rf"['’][sS](?!{_FORMAT_3_LETTER})"
_FORMAT_3_JOINER = rf"_+|(?<=\d)[.,:/](?=\d)|(?<=\d)-|-(?=\d)|(?!{_FORMAT_3_POSSESSIVE})['’]"
_FORMAT_3_WORD = regex.compile(
    rf"(?V1){_FORMAT_3_LETTER}+(?:(?:{_FORMAT_3_JOINER}){_FORMAT_3_LETTER}+)*|{_FORMAT_3_POSSESSIVE}|{SYMBOL}"
)


def migrate_config(config: ModelConfig) -> ModelConfig:
    """Disables the model features that `config.format_version` predates."""
    model_settings = dataclasses.replace(config.model_settings, **_get_disabled_features(config.format_version))
    return msgspec.structs.replace(config, model_settings=model_settings)


def migrate_weights(format_version: int, weights: dict[str, "Tensor"], settings: ModelSettings) -> dict[str, "Tensor"]:
    """Adds the parameters that a model file of `format_version` lacks."""
    if format_version != 1:
        return weights
    return _create_format_2_parameters(weights["embedding.pieces"], settings) | weights


def migrate_checkpoint(
    format_version: int, progress: dict[str, Any], tensors: dict[str, "Tensor"]
) -> tuple[dict[str, Any], dict[str, "Tensor"]]:
    """Returns a checkpoint's `progress.json` content and "prefix/name" tensors in the current format."""
    progress = progress | {"settings": progress["settings"] | _get_disabled_features(format_version)}
    if format_version != 1:
        return progress, tensors
    settings = build_settings(ModelSettings, progress["settings"])
    parameters = _create_format_2_parameters(tensors["weights/embedding.pieces"], settings)
    migrated_tensors = dict(tensors)
    for prefix in {key.split("/")[0] for key in tensors if key.endswith("/output.bias")}:
        is_adam_moment = prefix.startswith("exp_avg")
        for name, parameter in parameters.items():
            migrated_tensors[f"{prefix}/{name}"] = parameter.clone().zero_() if is_adam_moment else parameter.clone()
    # Format 1 did not record the explicitly set settings ("given"), so all of its values become the run's defaults.
    return progress | {"given": [], RESCORE_BEST_KEY: True}, migrated_tensors


def deserialize_tokenizer(serialized: bytes) -> Tokenizer:
    """Loads a SentencePiece model of any format. Only a format 1 vocabulary lacks the line break token."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)
    if processor.id_to_piece(PAD_ID) == PAD_TOKEN:
        return Tokenizer(serialized)
    line_break_id = processor.piece_to_id(f"▁{LINE_BREAK_MARKER}")
    return Format3Tokenizer(serialized) if line_break_id > UNKNOWN_ID else Format1Tokenizer(serialized)


def _get_disabled_features(format_version: int) -> dict[str, Any]:
    return {name: False for name, first_version in _FIRST_VERSION_BY_FEATURE.items() if format_version < first_version}


def _create_format_2_parameters(token_embedding: "Tensor", settings: ModelSettings) -> dict[str, "Tensor"]:
    """Returns the parameters added in format 2, with values that leave the output unchanged.

    `token_embedding` [V, E] supplies the vocabulary size, the dtype and the device.
    """
    shapes: dict[str, tuple[int, ...]] = {
        "embedding.glued": (1, settings.embedding_size),
        "embedding.features": (2, settings.embedding_size),
        "output.glue_weight": (1, 4 * settings.hidden_size),
        "output.glue_bias": (1,),
        "output.piece_glue": (len(token_embedding), 1),
    }
    if settings.pointer:
        shapes["decoder.attention.cue_weight"] = (_COPY_CUE_COUNT, 2 * settings.hidden_size)
        shapes["decoder.attention.cue_bias"] = (_COPY_CUE_COUNT,)
    parameters = {name: token_embedding.new_zeros(shape) for name, shape in shapes.items()}
    parameters["output.glue_bias"].fill_(_DISABLED_LOGIT)  # format 1 tokens include their spacing
    return parameters


def _clean_format_1_text(text: str) -> str:
    """Cleans as format 1 did: removes every match of `TAG_PATTERN`, even in code spans, and all line breaks."""
    without_tags = "`".join(TAG_PATTERN.sub(get_tag_replacement, part) for part in text.split("`"))
    return " ".join(clean_text(without_tags).split())


class Format3Tokenizer(Tokenizer):
    """The tokenizer of format 2 and 3 models, in which each grapheme of an unspaced script is a word."""

    sentence_terminators = ".!?。！？।؟\n"
    _word_pattern = _FORMAT_3_WORD

    @staticmethod
    def split_words(text: str) -> list[str]:
        return _FORMAT_3_WORD.findall(text)

    @staticmethod
    def _add_word_prefix(word: str) -> str:
        return word if is_unspaced(word) else add_word_prefix(word)

    def encode_words(self, words: Sequence[str]) -> np.ndarray:
        """Segments `words` again, since a fine-tuned model's lexicon has words of the current format."""
        return self.encode_cleaned([" ".join(words)]).packed_ids

    def regroup_words(self, words: list[str]) -> list[str]:
        if all(map(str.isascii, words)):
            return words
        text = self.join_words(words)
        ends = [match.end() for match in WORD_PATTERN.finditer(text)]
        return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _starts_word(self, token: str) -> bool:
        return super()._starts_word(token) or bool(is_unspaced(token))


class Format1Tokenizer(Format3Tokenizer):
    """The tokenizer of format 1 models, whose tokens include their spacing and may include adjacent punctuation."""

    has_context_free_words = False
    clean_text = staticmethod(_clean_format_1_text)

    def join_words(self, words: Iterable[str]) -> str:
        return "".join(words)

    def _encode_text(self, text: str, max_characters: int | None) -> list[int]:
        return super()._encode_text(text.replace("\n", " "), max_characters)

    def _encode_chunk(self, chunk: str) -> PackedIds:
        marked_text = insert_case_markers(" " + chunk) if chunk else ""
        if self.tokens[FIRST_CASE_MARKER_ID] != CASE_MARKERS[0]:  # a word-level vocabulary
            marked_text = _FORMAT_1_WORD.sub(
                lambda word: word[0] if word[1] else f" {NO_SPACE_MARKER}{word[2]}", marked_text
            )
        packed_ids = []
        case = LOWER
        for token_id in self._processor.encode(marked_text):
            if 0 <= token_id - FIRST_CASE_MARKER_ID < len(CASE_MARKERS):
                case = (TITLE, UPPER, LOWER)[token_id - FIRST_CASE_MARKER_ID]
            else:
                packed_ids.append(token_id * FORM_COUNT + case)
                case = UPPER if case == UPPER else LOWER
        return tuple(packed_ids)

    def _find_truncation_index(self, packed_ids: list[int], max_length: int) -> int:
        return max_length

    def _starts_word(self, token: str) -> bool:
        return not ((token[0].isalnum() and not is_unspaced(token)) or token.startswith("<0x"))

    def _detokenize_word(self, packed_ids: PackedIds) -> str:
        return self._decode_with_case(packed_ids)
