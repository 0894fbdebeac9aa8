"""The settings that are saved with a model. Field names are flags and `config.json` keys. Imports no torch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from winsum.errors import InputError
from winsum.settings import (
    LayerCount,
    LayerWidth,
    NonNegativeInt,
    PositiveInt,
    Rate,
    SequenceLength,
    Weight,
    build_settings,
    define_setting,
    get_setting_names,
    reject_unknown_settings,
)

# The decoder's conditioning vector for each --length: (1 if a length is requested, log(requested / typical length)).
LENGTH_CONDITIONS = {"short": (1.0, -0.5), "usual": (0.0, 0.0), "long": (1.0, 0.5)}


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    hidden_size: LayerWidth = define_setting(128, "LSTM units per encoder direction; the decoder has twice as many")
    embedding_size: LayerWidth = define_setting(128, "dimension of the token embedding")
    encoder_layers: LayerCount = define_setting(1, "number of BiLSTM layers")
    decoder_layers: LayerCount = define_setting(1, "number of decoder LSTM layers")
    tie_embeddings: bool = define_setting(True, "tie the output projection to the token embedding")
    window: Literal["guided", "predicted", "notebook", "global"] = define_setting(
        "guided", "how the local attention window is positioned; global attends to every source token"
    )
    half_width: Annotated[int, Meta(ge=1, le=256)] = define_setting(
        5, "D: the attention window spans 2D+1 tokens, with sigma D/2"
    )
    score: Literal["general", "additive", "dot"] = define_setting("general", "attention score function")
    pointer: bool = define_setting(True, "let the decoder copy source tokens (pointer-generator)")
    gist: bool = define_setting(
        True, "condition every decoder step on a document vector, trained with a bag-of-words loss on the summary"
    )
    length_control: bool = define_setting(True, "train the length conditioning that --length short and long require")
    coverage: Weight = define_setting(
        0.0, "weight of the coverage loss, which penalizes repetition; 0.5 if summaries are sentences"
    )
    dropout: Rate = define_setting(0.25, "dropout probability; 0.2 if summaries are sentences")

    def __post_init__(self) -> None:
        if self.window == "guided" and not self.pointer:
            raise InputError("--window guided requires --pointer; enable --pointer or choose another --window")
        if self.coverage and not self.pointer:
            raise InputError(f"--coverage {self.coverage} requires --pointer; enable --pointer or set --coverage 0")


@dataclass(frozen=True)
class SearchSettings:
    """Decoding (each model stores its defaults, tuned on the validation set)"""

    beam_size: Annotated[int, Meta(ge=1, le=1024)] = define_setting(1, "beam search hypotheses per text; 1 is greedy")
    length: Literal["short", "usual", "long"] = define_setting(
        "usual", "summary length that the model is conditioned on; does not truncate"
    )
    min_length: SequenceLength = define_setting(1, "minimum summary length in tokens")
    max_length: SequenceLength = define_setting(32, "maximum summary length in tokens")
    length_penalty: Annotated[float, Meta(ge=0, le=10)] = define_setting(
        1.0, "exponent in score = log-probability / length ** length_penalty"
    )
    no_repeat: NonNegativeInt = define_setting(
        2, "block repeated word n-grams of this size, and words repeated at close range; 0 disables both"
    )
    guidance: Annotated[float, Meta(ge=0, le=10)] = define_setting(
        0.0, "guidance scale: extrapolates the document vector away from its mean, for less generic summaries"
    )
    n_best: Annotated[int, Meta(ge=1, le=1024)] = define_setting(1, "summaries returned per text")
    batch_size: PositiveInt | None = define_setting(None, "texts per decoding batch; the default depends on the device")

    def __post_init__(self) -> None:
        if self.min_length > self.max_length:
            raise InputError(f"--min-length {self.min_length} exceeds --max-length {self.max_length}")
        if self.n_best > self.beam_size:
            raise InputError(f"--n-best {self.n_best} exceeds --beam-size {self.beam_size}")

    @classmethod
    def parse_overrides(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the search settings in `values` that are not None, converted to their types and validated."""
        overrides = {name: values[name] for name in get_setting_names(cls) if values.get(name) is not None}
        validated = cls().apply_overrides(overrides)
        return {name: getattr(validated, name) for name in overrides}

    def apply_overrides(self, values: Mapping[str, Any]) -> "SearchSettings":
        """Returns a copy with `values` applied. Existing limits that conflict with an override are relaxed to fit."""
        reject_unknown_settings(values, SearchSettings)
        overrides = {name: value for name, value in values.items() if value is not None}
        requested = build_settings(SearchSettings, {"max_length": 16384, "beam_size": 1024} | overrides)
        defaults = dataclasses.asdict(self) | {
            "min_length": min(self.min_length, requested.max_length),
            "max_length": max(self.max_length, requested.min_length),
            "beam_size": max(self.beam_size, requested.n_best),
        }
        return build_settings(SearchSettings, defaults | overrides)
