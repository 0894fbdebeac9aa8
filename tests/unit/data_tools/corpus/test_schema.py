"""Cache keys, file names and metadata keys are stored formats. Checkpoints store the keys."""

import json

import pytest

from tests.support.training import write_pairs
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.settings import DataSettings

INPUT_FILES = {
    "plain.csv": "text,summary\nA long day.,Tired\n",
    "options.tsv": "shop\ttext\tsummary\nshop\ttext\tsummary\nAl's\tA long day.\tTired\n",
    "splits/train.src": "A long day.\n",
    "splits/train.tgt": "Tired\n",
    "splits/dev.src": "A short day.\n",
    "splits/dev.tgt": "Rested\n",
    "paired/texts/1.txt": 'It\'s a "long"\tday.\nCafé\xa0\\',
    "paired/summaries/1.txt": "I'm tired",
}
PARSING_OPTIONS = {
    "text_column": ["shop", "text"],
    "encoding": "cp1252",
    "header_row": 2,
    "quoting": "none",
    "join_lists": True,
}
TOKENIZATION_OPTIONS = {"vocabulary": "word", "vocab_size": 300, "max_source_length": 20, "max_summary_length": 5}
SETTINGS_BY_KEY = {
    "d01da8783c598b69661ef6046755be96": {},
    "f3ee6e3b482e22484033663485ed7a34": {"data": "plain.csv"},
    "37f80444b7361e0a097813dfae4e6a5b": {"data": "plain.csv", **TOKENIZATION_OPTIONS},
    "3d9ba75614fa434b72b66a864eeffb9b": {
        "data": "plain.csv",
        "unlabelled": "splits/dev.src",
        "teacher_labels": "plain.csv",
    },
    "b9d5ddd492b50e8876aa579336679220": {"data": "options.tsv", **PARSING_OPTIONS},
    "28a998a32ac1fec9b0167ca9668e85b3": {"data": "splits"},
    "3ac0e321c128da411e7ba06a6b8d2f26": {"data": "paired"},
}


@pytest.mark.parametrize("expected_key", SETTINGS_BY_KEY)
def test_cache_key_is_stable(tmp_path, monkeypatch, expected_key):
    for name, content in INPUT_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
    monkeypatch.chdir(tmp_path)
    assert CorpusBuilder(DataSettings(**SETTINGS_BY_KEY[expected_key])).key == expected_key


def test_cache_file_names_and_metadata_keys_are_stable(tmp_path):
    data = write_pairs(tmp_path / "a.jsonl", [(f"Review {index} of the tea.", f"Tea {index}") for index in range(40)])
    builder = CorpusBuilder(DataSettings(data=str(data), cache_dir=str(tmp_path)))
    corpus = builder.prepare_corpus()
    assert corpus.directory.name == f"{builder.key}-4"
    assert {path.name for path in corpus.directory.iterdir()} == {
        *("checksums.json", "facts.json", "lexicon.json", "tokenizer.model", "validation.jsonl", "test.jsonl"),
        *(f"{array}.{suffix}" for array in ("sources", "summaries", "unlabelled") for suffix in ("codes", "lengths")),
    }
    expected_metadata = {
        "synthetic": False,
        "rows": {"train": 36, "validation": 2, "test": 2},
        "peoples_pairs": 36,
        "from_teacher": [],
        "dropped": {},
        "cut": {},
        "new_script": False,
        "vocab_size": len(corpus.tokenizer),
        "max_source_length": 200,
        "max_summary_length": 16,
    }
    assert (corpus.directory / "facts.json").read_text() == json.dumps(expected_metadata)
    assert corpus.metadata.to_dict() == expected_metadata
