"""Splitting, deduplication and truncation in a prepared corpus."""

import numpy as np
import pytest

from tests.support.training import write_pairs
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.splitting import compute_dedup_hash
from winsum.data_tools.settings import DataSettings
from winsum.errors import InputError
from winsum.modeling.text.token_ids import UNFINISHED_PACKED_ID

PAIRS = [(f"Review number {number} of the tea.", f"Tea {number}") for number in range(100)]


def prepare_corpus(path, **settings):
    return CorpusBuilder(DataSettings(data=str(path), **settings)).prepare_corpus()


def decode_training_texts(corpus):
    return [corpus.tokenizer.decode(row) for row in corpus.sources.get_rows()]


def test_near_duplicate_texts_stay_in_one_split(tmp_path):
    near_duplicates = [(f"  {text.upper()}<br />!", "Another title") for text, _ in PAIRS]
    corpus = prepare_corpus(write_pairs(tmp_path / "all.jsonl", PAIRS + near_duplicates))
    held_out = [[text for text, _ in corpus.read_held_out_rows(split)] for split in ("validation", "test")]
    hashes_by_split = [
        {compute_dedup_hash(text) for text in texts} for texts in (decode_training_texts(corpus), *held_out)
    ]
    assert [len(hashes) for hashes in hashes_by_split] == [90, 5, 5]
    assert len(set.union(*hashes_by_split)) == 100
    assert corpus.metadata.row_counts == {"train": 180, "validation": 10, "test": 10}


def test_split_is_independent_of_row_order(tmp_path):
    first, second = (prepare_corpus(write_pairs(tmp_path / f"{step}.jsonl", PAIRS[::step])) for step in (1, -1))
    assert first.read_held_out_rows("test") == second.read_held_out_rows("test")[::-1]


def test_dropped_and_truncated_rows_are_counted(tmp_path):
    edge_cases = [("", "No text"), ("<br />", "Markup only"), ("No summary", None), PAIRS[50], ("tea " * 50, "Long")]
    write_pairs(tmp_path / "train.jsonl", PAIRS + edge_cases)
    write_pairs(tmp_path / "validation.jsonl", PAIRS[:3])
    write_pairs(tmp_path / "test.jsonl", [(PAIRS[3][0].lower(), ["One", "Two"])])
    corpus = prepare_corpus(tmp_path, max_source_length=20)
    assert corpus.metadata.dropped_counts == {
        "empty text": 2,
        "text is in validation or test": 4,
        "repeats an earlier row": 1,
    }
    assert list(map(corpus.tokenizer.decode, corpus.unlabelled.get_rows())) == ["No summary"]
    assert corpus.metadata.truncated_counts == {"training texts over 20 tokens": 1}
    assert decode_training_texts(corpus) == [text for text, _ in PAIRS[4:]] + [" ".join(["tea"] * 20)]
    assert corpus.read_held_out_rows("test") == [("review number 3 of the tea.", ["One", "Two"])]


def test_truncated_summary_ends_at_word_boundary_and_is_marked_unfinished(tmp_path):
    pairs = [(text, f"Tea {number + 90000} is here") for number, (text, _) in enumerate(PAIRS)]
    corpus = prepare_corpus(write_pairs(tmp_path / "a.jsonl", pairs), max_summary_length=3)
    assert {(corpus.tokenizer.decode(row[:-1]), row[-1]) for row in corpus.summaries.get_rows()} == {
        ("Tea", UNFINISHED_PACKED_ID)
    }


def test_cache_is_keyed_by_content_and_settings(tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", PAIRS)
    first = prepare_corpus(path)
    modification_time = (first.directory / "facts.json").stat().st_mtime_ns
    assert prepare_corpus(write_pairs(tmp_path / "b.jsonl", PAIRS)).directory == first.directory
    assert (first.directory / "facts.json").stat().st_mtime_ns == modification_time
    assert isinstance(first.sources.packed_ids.base, np.memmap)
    assert (
        len(
            {
                first.directory,
                prepare_corpus(path, vocab_size=400).directory,
                prepare_corpus(write_pairs(path, PAIRS[1:])).directory,
            }
        )
        == 3
    )


@pytest.mark.parametrize(
    ("pairs", "message"), [([("text", "")] * 9, "no row has both"), (PAIRS[:2] * 9, "2 different texts")]
)
def test_insufficient_data_is_rejected(tmp_path, pairs, message):
    with pytest.raises(InputError, match=message):
        prepare_corpus(write_pairs(tmp_path / "a.jsonl", pairs))
