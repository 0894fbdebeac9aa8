"""Reads pretrained word vectors in the text formats of GloVe, word2vec and fastText."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from winsum.data_tools.formats.files import open_bytes
from winsum.errors import InputError


def validate_vector_size(path: Path, embedding_size: int) -> None:
    """Raises InputError unless the first line of `path` declares or has `embedding_size` dimensions."""
    with open_bytes(path) as file:
        fields = file.readline(1 << 20).split()
    # word2vec and fastText files start with the header "word_count vector_size".
    is_header = len(fields) == 2 and fields[0].isdigit() and fields[1].isdigit()
    vector_size = int(fields[1]) if is_header else max(0, len(fields) - 1)
    if vector_size != embedding_size:
        raise InputError(f"{path} has {vector_size}-dimensional vectors, but --embedding-size is {embedding_size}")


def read_vectors(path: Path, words: Sequence[str], embedding_size: int) -> dict[int, np.ndarray]:
    """Maps indices of `words` to vectors [embedding_size]. A lowercase entry takes precedence over a cased one."""
    vocabulary = {word.encode() for word in words if word}
    vectors: dict[bytes, np.ndarray] = {}
    with open_bytes(path) as file:
        for line_number, line in enumerate(file, 1):
            word, _, values = line.partition(b" ")
            lowercase_word = word.decode(errors="replace").lower().encode()
            if lowercase_word in vocabulary and (word == lowercase_word or lowercase_word not in vectors):
                fields = values.split()
                is_phrase = len(fields) > embedding_size  # the entry's key contains a space
                is_header = line_number == 1 and len(fields) == 1
                if is_phrase or is_header:
                    continue
                try:
                    vectors[lowercase_word] = np.array(fields, np.float32).reshape(embedding_size)
                except ValueError:
                    raise InputError(
                        f"{path}, line {line_number}: expected a word and {embedding_size} numbers as text"
                    ) from None
    if not vectors:
        raise InputError(f"{path} has no word of this vocabulary")
    return {index: vectors[word.encode()] for index, word in enumerate(words) if word.encode() in vectors}
