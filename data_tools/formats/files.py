"""Low-level file access: format detection by extension, decompression, decoding and the row size limit."""

import io
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import xxhash

from winsum.errors import InputError

MAX_ROW_CHARACTERS = 16_000_000
ROW_TOO_LONG_MESSAGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"

COMPRESSION_BY_EXTENSION = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
FORMAT_BY_EXTENSION = {f".{name}": name for name in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx")}
FORMAT_BY_EXTENSION |= {".tab": "tsv", ".ndjson": "jsonl", ".pq": "parquet", ".xlsm": "xlsx"}
UNSUPPORTED_EXTENSIONS = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".doc", ".docx", ".pdf"),
    *(".tar", ".tgz", ".7z", ".rar", ".arrow"),
)
_IO_ERRORS: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def get_extension(path: Path) -> str:
    """Returns the lowercase extension without the compression suffix: ".csv" for "Reviews.CSV.gz"."""
    name = Path(path.name.strip().lower())
    if name.suffix == ".zip" and zipfile.is_zipfile(path):
        return Path(_get_single_zip_member(path)).suffix.lower()
    return Path(name.stem).suffix if name.suffix in COMPRESSION_BY_EXTENSION else name.suffix


def _get_single_zip_member(path: Path) -> str:
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise InputError(f"{path}: the archive contains {len(members)} files, expected 1; extract it first")
    return members[0]


@contextmanager
def translate_read_errors(path: Path, *format_errors: type[Exception]) -> Iterator[None]:
    """Converts I/O errors, decompression errors and `format_errors` to a one-line InputError that names `path`."""
    try:
        yield
    except InputError:
        raise
    except _IO_ERRORS + format_errors as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"{path}: cannot be read: {cause}") from error


@contextmanager
def open_bytes(path: Path, seekable: bool = False) -> Iterator[IO[bytes]]:
    """Opens `path` for decompressed reading. Parquet and .xlsx have their index at the end, so they need `seekable`."""
    with translate_read_errors(path), path.open("rb") as stream:
        if not (compression := COMPRESSION_BY_EXTENSION.get(path.suffix.strip().lower())):
            yield stream
            return
        from compression.zstd import ZstdError
        from fsspec.compression import compr

        options = {"filename": _get_single_zip_member(path)} if compression == "zip" else {}
        with (
            translate_read_errors(path, ZstdError, RuntimeError),
            compr[compression](stream, mode="r", **options) as decompressed,
        ):
            if not seekable:
                yield decompressed
                return
            with tempfile.TemporaryFile() as temporary_file:
                shutil.copyfileobj(decompressed, temporary_file)
                yield temporary_file


def decode_lines(
    stream: IO[bytes], name: str, encoding: str, newline: str = "", split_long_lines: bool = False
) -> Iterator[str]:
    """Yields the lines of `stream` with their terminators.

    A line longer than `MAX_ROW_CHARACTERS` raises InputError or, with `split_long_lines`, is yielded in segments.
    """
    readline = io.TextIOWrapper(stream, encoding, newline=newline).readline
    line_count = 0
    try:
        while line := readline(MAX_ROW_CHARACTERS + 1):
            if not line_count and "\0" in (line := line.removeprefix("\ufeff")):
                raise UnicodeError  # NUL bytes indicate UTF-16, which most other codecs decode without an error
            line_count += 1
            if len(line) > MAX_ROW_CHARACTERS and not split_long_lines:
                raise InputError(f"{name}, line {line_count}: {ROW_TOO_LONG_MESSAGE}")
            yield line
    except UnicodeError as error:
        line_count += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
        raise InputError(
            f"{name}, line {line_count + 1}: not {encoding.upper()} text; pass its encoding with --encoding, "
            'such as cp1252 (Excel\'s "CSV" in Western locales) or utf-16 (Excel\'s "Unicode Text")'
        ) from None


def read_lines(path: Path, encoding: str, newline: str = "", split_long_lines: bool = False) -> Iterator[str]:
    with open_bytes(path) as stream:
        yield from decode_lines(stream, str(path), encoding, newline, split_long_lines)


def hash_files(paths: Iterable[Path]) -> str:
    """Returns the XXH3 hex digest of each file's raw bytes followed by its decimal size. The digest is stored."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with translate_read_errors(path), path.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
            digest.update(str(stream.tell()).encode())
    return digest.hexdigest()
