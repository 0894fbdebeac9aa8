"""A model with its tokenizer, lexicon and defaults, and the files that every runtime uses. Imports no torch."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from winsum.modeling.search.confidence import Calibration
from winsum.modeling.serialization.migrations import deserialize_tokenizer
from winsum.modeling.serialization.model_directory import CONFIG_FILE, LEXICON_FILE, TOKENIZER_FILE, read_verified_file
from winsum.modeling.serialization.schemas import (
    MODEL_FORMAT_VERSION,
    CalibrationSchema,
    ModelConfig,
    decode_lexicon,
    encode_config,
    encode_lexicon,
    to_schema,
)
from winsum.modeling.settings import ModelSettings, SearchSettings
from winsum.modeling.text.lexicon import Lexicon
from winsum.modeling.text.tokenizer import Tokenizer


@dataclass
class ModelBundle[ModelT]:
    """Everything that inference needs."""

    model: ModelT  # a torch module or an ONNX runtime
    tokenizer: Tokenizer
    search_settings: SearchSettings
    max_source_length: int
    lexicon: Lexicon = field(default_factory=Lexicon)
    calibration: Calibration | None = None
    columns: tuple[str | None, str | None] = (None, None)  # the training data's text and summary column names
    fields: list[str] = field(default_factory=list)  # the field names of a multi-field input

    def serialize_files(
        self, model_settings: ModelSettings, export_checksums: dict[str, str] | None = None
    ) -> dict[str, bytes]:
        """Returns file contents by name, without the weights. `config.json` is last, so that it is written last."""
        lexicon_bytes = encode_lexicon(self.lexicon)
        text_column, summary_column = self.columns
        config = ModelConfig(
            format_version=MODEL_FORMAT_VERSION,
            model_settings=model_settings,
            search_settings=self.search_settings,
            max_source_length=self.max_source_length,
            tokenizer_sha256=hashlib.sha256(self.tokenizer.serialized).hexdigest(),
            lexicon_sha256=hashlib.sha256(lexicon_bytes).hexdigest(),
            calibration=to_schema(self.calibration, CalibrationSchema) if self.calibration else None,
            text_column=text_column,
            summary_column=summary_column,
            fields=self.fields,
            export_checksums=export_checksums,
        )
        return {
            TOKENIZER_FILE: self.tokenizer.serialized,
            LEXICON_FILE: lexicon_bytes,
            CONFIG_FILE: encode_config(config),
        }


def read_bundle[ModelT](directory: Path, config: ModelConfig, model: ModelT) -> ModelBundle[ModelT]:
    """Reads the tokenizer and the lexicon in `directory`, verifying their checksums, and bundles them with `model`."""
    tokenizer = deserialize_tokenizer(read_verified_file(directory / TOKENIZER_FILE, config.tokenizer_sha256))
    bundle = ModelBundle(
        model, tokenizer, config.search_settings, config.max_source_length, columns=config.columns, fields=config.fields
    )
    if config.lexicon_sha256:
        bundle.lexicon = decode_lexicon(read_verified_file(directory / LEXICON_FILE, config.lexicon_sha256))
    if config.calibration:
        bundle.calibration = Calibration(slope=config.calibration.slope, intercept=config.calibration.intercept)
    return bundle
