"""Small random models, token rows and tokenizers."""

import types

import numpy as np
import torch

from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.settings import ModelSettings
from winsum.modeling.text.lexicon import Lexicon
from winsum.modeling.text.token_ids import FIRST_TEXT_TOKEN_ID, FORM_COUNT
from winsum.modeling.text.tokenizer_training import train_tokenizer
from winsum.modeling.text.words import extract_unique_words

ATTENTION_WINDOWS = ["guided", "predicted", "notebook", "global"]
ATTENTION_SCORES = ["general", "additive", "dot"]
VOCAB_SIZE = 24


def create_random_model(dtype=torch.float64, vocab_size=VOCAB_SIZE, seed=0, **settings):
    """Adds noise to every trainable parameter, so that zero-initialized ones also affect the output."""
    torch.manual_seed(seed)
    model_settings = ModelSettings(**{"hidden_size": 6, "embedding_size": 8, "dropout": 0.0} | settings)
    model = Seq2SeqModel(model_settings, vocab_size, dtype)
    with torch.no_grad():
        for parameter in get_trainable_parameters(model):
            parameter.add_(torch.randn_like(parameter) * 0.3)
    return model.double() if dtype == torch.float64 else model


def get_trainable_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def create_random_rows(lengths, seed=0, vocab_size=VOCAB_SIZE):
    """Returns one array of packed ids for each of `lengths`."""
    generator = np.random.default_rng(seed)
    return [generator.integers(FIRST_TEXT_TOKEN_ID * FORM_COUNT, vocab_size * FORM_COUNT, length) for length in lengths]


def create_tokenizer(texts, vocab_size=500, word_level=False):
    return train_tokenizer(map(extract_unique_words, texts), vocab_size, word_level)


def create_constraint_tables(model):
    """Returns tables in which each token is a complete word and no lexicon restricts the output."""
    tokenizer = types.SimpleNamespace(
        get_token_texts=lambda: [f"w{token_id}" for token_id in range(model.vocab_size)],
        is_word_start=np.ones(model.vocab_size, bool),
        has_context_free_words=True,
        sentence_terminators=".",
        encode_words=lambda words: np.zeros(1),
    )
    return ConstraintTables.from_tokenizer(tokenizer, Lexicon())
