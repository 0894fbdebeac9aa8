"""The Parquet reader, and the conversion of Arrow record batches that Hugging Face datasets also use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from winsum.data_tools.formats import files
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.table import NumberedRows, Table

# Rows per record batch. Other columns can contain images, and the sizes in the file metadata do not account for
# dictionary encoding, so batches with all columns are small.
ALL_COLUMNS_BATCH_SIZE = 32
SELECTED_COLUMNS_BATCH_SIZE = 512


class ParquetTable(Table):
    STORED_NAME = "ParquetTable"

    def __init__(self, path: Path, column_spec: ColumnSpec) -> None:
        super().__init__(str(path))
        self._path = path
        with self._open_file() as parquet_file:
            self.schema = parquet_file.schema_arrow
        self.select_columns(column_spec, self.iter_rows(), self.schema.names)

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        import pyarrow.parquet

        with (
            files.open_bytes(self._path, seekable=True) as stream,
            files.translate_read_errors(self._path, pyarrow.ArrowException, ValueError),
        ):
            # The defaults of `buffer_size` and `pre_buffer` load an entire row group, which is often the entire file.
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)

    def iter_batches(self, columns: list[str] | None = None) -> Iterator[Any]:
        batch_size = SELECTED_COLUMNS_BATCH_SIZE if columns else ALL_COLUMNS_BATCH_SIZE
        with self._open_file() as parquet_file:
            yield from parquet_file.iter_batches(batch_size, columns=columns, use_threads=False)

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        return iter_arrow_rows(self.iter_batches(self.required_columns if selected_only else None))


def iter_arrow_rows(batches: Iterable[Any]) -> NumberedRows:
    transposed = ((batch.column_names, zip(*map(_convert_column, batch.columns), strict=True)) for batch in batches)
    return enumerate((dict(zip(names, row, strict=True)) for names, rows in transposed for row in rows), 1)


def _convert_column(column: Any) -> list[Any]:
    """Converts an Arrow array to a list. A value outside Python's range, such as the year 0, becomes a string."""
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):
        if len(column) > 1:
            return [_convert_column(column.slice(index, 1))[0] for index in range(len(column))]
        return [column.to_string(skip_new_lines=True, window=1 << 20).removeprefix("[").removesuffix("]")]
