"""The modes of atomically written files."""

import os
import stat

import pytest

from winsum.atomic import SHARED_FILE_MODE, open_atomically, write_atomically


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_new_file_is_owner_only_while_it_is_written(tmp_path):
    (tmp_path / ".texts.partial").touch(0o644)
    with open_atomically(tmp_path / "texts"):
        assert get_mode(tmp_path / ".texts.partial") == 0o600
    assert get_mode(tmp_path / "texts") == 0o600


def test_shared_file_follows_umask(tmp_path):
    write_atomically(tmp_path / "weights", b"", SHARED_FILE_MODE)
    assert get_mode(tmp_path / "weights") == 0o644


def test_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "texts").touch(0o640)
    write_atomically(tmp_path / "texts", b"new")
    assert get_mode(tmp_path / "texts") == 0o640
