"""Reading pretrained word vectors."""

import gzip

import pytest

from winsum.data_tools.corpus.vectors import read_vectors, validate_vector_size
from winsum.errors import InputError


@pytest.mark.parametrize("header", ["", "4 2\n"], ids=["glove", "word2vec and fastText"])
def test_vectors_are_read_and_size_is_validated(tmp_path, header):
    path = tmp_path / "vectors.txt"
    path.write_text(header + "Tea 9 9 \ntea 1 2 \nCafé 3 4 \nother 5 6 \n", encoding="utf-8")
    vectors = read_vectors(path, ["tea", "absent", "café", "tea", "4"], 2)
    validate_vector_size(path, 2)
    assert {index: vector.tolist() for index, vector in vectors.items()} == {0: [1, 2], 2: [3, 4], 3: [1, 2]}
    with pytest.raises(InputError, match="has 2-dimensional vectors, but --embedding-size is 8"):
        validate_vector_size(path, 8)


def test_compressed_vectors_are_read(tmp_path):
    path = tmp_path / "vectors.txt.gz"
    path.write_bytes(gzip.compress(b"tea 1 2\njam 3 4\n"))
    validate_vector_size(path, 2)
    assert read_vectors(path, ["jam"], 2)[0].tolist() == [3, 4]
