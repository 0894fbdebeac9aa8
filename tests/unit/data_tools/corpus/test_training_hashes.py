import shutil

import pytest

from tests.support.factories import create_tokenizer
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.data_tools.corpus.training_hashes import HASHES_FILE, find_trained_rows, save_training_hashes
from winsum.errors import InputError

TEXTS = [f"{number} {text}" for number, (text, _) in enumerate(generate_reviews(30, seed=2))]


@pytest.fixture(scope="module")
def tokenizer():
    return create_tokenizer(TEXTS)


def create_run(directory, tokenizer, texts, max_source_length, init_from=None):
    (directory / "model").mkdir(parents=True)
    sources = tokenizer.encode(texts, max_source_length)
    save_training_hashes(directory, sources, max_source_length, tokenizer, init_from)
    return directory / "model"


def test_training_texts_are_found_across_case_and_fine_tuning(tokenizer, tmp_path):
    parent = create_run(tmp_path / "parent", tokenizer, TEXTS[:10], 12)
    child = create_run(tmp_path / "child", tokenizer, TEXTS[10:20], 200, str(parent))
    lowercased_texts = [text.lower() for text in TEXTS]
    assert find_trained_rows(parent, tokenizer, lowercased_texts).tolist() == [True] * 10 + [False] * 20
    assert find_trained_rows(child, tokenizer, TEXTS).tolist() == [True] * 20 + [False] * 10


def test_hashes_are_private_and_apply_only_to_the_models_of_their_run(tokenizer, tmp_path):
    model_directory = create_run(tmp_path / "run", tokenizer, TEXTS, 200)
    hashes_file = tmp_path / "run" / HASHES_FILE
    assert not any(model_directory.iterdir()) and hashes_file.stat().st_mode & 0o777 == 0o600
    assert find_trained_rows(shutil.copytree(model_directory, tmp_path / "copy"), tokenizer, TEXTS) is None
    assert find_trained_rows(model_directory, create_tokenizer(TEXTS[:9]), TEXTS) is None
    hashes_file.write_bytes(hashes_file.read_bytes()[:100])
    with pytest.raises(InputError, match="is corrupt; delete it"):
        find_trained_rows(model_directory, tokenizer, TEXTS)
