"""Initial settings and weights of a run: random, from `--init-from`, or with `--vectors`."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

from winsum.data_tools.corpus.prepared import Corpus
from winsum.data_tools.corpus.vectors import read_vectors, validate_vector_size
from winsum.data_tools.settings import DataSettings
from winsum.errors import InputError
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.serialization.weights import TorchBundle, load_bundle
from winsum.modeling.settings import ModelSettings
from winsum.settings import format_flag
from winsum.trainer.settings import RunSettings

_SHAPE_INDEPENDENT_SETTINGS = ("dropout", "half_width")


def inherit_parent_settings(settings: RunSettings) -> tuple[RunSettings, TorchBundle | None]:
    """Validates `settings.start`. With `--init-from`, returns the inherited settings and the parent model."""
    if settings.start.vectors:
        validate_vector_size(Path(settings.start.vectors), settings.model.embedding_size)
    if not settings.start.init_from:
        return settings, None
    parent = load_bundle(settings.start.init_from)
    for name in ("vocab_size", "vocabulary"):
        if name in settings.explicit_names and (value := getattr(settings.data, name)) != getattr(DataSettings, name):
            raise InputError(
                f"{format_flag(name)} {value} cannot be set with --init-from, which supplies the vocabulary"
            )
    inherited = dataclasses.asdict(parent.model.settings)
    inherited["length_control"] = settings.model.length_control
    overrides = {name: getattr(settings.model, name) for name in inherited if name in settings.explicit_names}
    overridable = (
        (*_SHAPE_INDEPENDENT_SETTINGS, "coverage") if overrides.get("coverage") else _SHAPE_INDEPENDENT_SETTINGS
    )
    conflicts = [
        f"{format_flag(name)} {inherited[name]} (not {value})"
        for name, value in overrides.items()
        if value != inherited[name] and name not in overridable
    ]
    if conflicts:
        raise InputError(
            f"--init-from cannot change a model's architecture: {settings.start.init_from} has {', '.join(conflicts)}"
        )
    return dataclasses.replace(settings, model=ModelSettings(**inherited | overrides)), parent


def initialize_model(settings: RunSettings, corpus: Corpus, parent: TorchBundle | None) -> Seq2SeqModel:
    torch.manual_seed(settings.schedule.seed)
    model = Seq2SeqModel(settings.model, len(corpus.tokenizer))
    weights = model.state_dict()
    # The parent may lack the coverage and length-control parameters, and the rows of newly added tokens.
    for name, parent_weight in (parent.model.state_dict() if parent else {}).items():
        if name in weights:
            weights[name][: len(parent_weight)] = parent_weight
    if model.document_encoder:
        smoothed_counts = corpus.count_summary_tokens() + 0.5
        model.document_encoder.log_prior.copy_(torch.from_numpy(np.log(smoothed_counts / smoothed_counts.sum())))
    if settings.start.vectors:
        vectors_by_token_id = read_vectors(
            Path(settings.start.vectors), corpus.tokenizer.get_token_texts(), settings.model.embedding_size
        )
        vectors = torch.from_numpy(np.stack(list(vectors_by_token_id.values())))
        with torch.no_grad():  # normalized to mean norm 1, like the randomly initialized rows
            model.embedding.token_weight[list(vectors_by_token_id)] = vectors / vectors.norm(dim=1).mean()
    model.embedding.token_weight.requires_grad_(not settings.start.freeze_embeddings)
    return model
