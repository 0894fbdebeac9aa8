"""Cache entries are verified by checksum and readable only by their owner."""

import os

import pytest

from tests.support.training import write_pairs
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.settings import DataSettings


@pytest.fixture
def builder(tmp_path):
    data = write_pairs(
        tmp_path / "a.jsonl", [(f"Review {number} of the tea.", f"Tea {number}") for number in range(40)]
    )
    return CorpusBuilder(DataSettings(data=str(data), cache_dir=str(tmp_path)))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-4]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.unlink(),
    ],
    ids=["truncated", "zeroed", "deleted"],
)
def test_corrupt_cache_entry_is_rebuilt(builder, capsys, corrupt_file):
    directory = builder.prepare_corpus().directory
    for path in read_files(directory):
        original_content = path.read_bytes()
        capsys.readouterr()
        corrupt_file(path)
        if path.exists() and path.read_bytes() == original_content:  # the file was already empty or all zeros
            continue
        builder.prepare_corpus()
        assert "corrupt" in capsys.readouterr().err and path.stat().st_size == len(original_content)


def test_cache_entry_has_owner_only_permissions(builder, tmp_path):
    tmp_path.chmod(0o777)
    previous_umask = os.umask(0)
    try:
        directory = builder.prepare_corpus().directory
    finally:
        os.umask(previous_umask)
    assert not any(path.stat().st_mode & 0o077 for path in [directory, *read_files(directory)])
