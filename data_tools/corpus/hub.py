"""Hugging Face datasets, from the Hub or from a `save_to_disk` directory."""

import contextlib
import re
from pathlib import Path
from typing import Any

from winsum.data_tools.corpus.directories import DATA_EXTENSIONS
from winsum.data_tools.corpus.schema import UNSPLIT_NAME
from winsum.data_tools.formats import files
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.parquet import ALL_COLUMNS_BATCH_SIZE, SELECTED_COLUMNS_BATCH_SIZE, iter_arrow_rows
from winsum.data_tools.formats.table import NumberedRows, Table
from winsum.errors import InputError

TIMEOUT_SECONDS = 5

_DATASET_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<configuration>[\w.-]+))?(#(?P<split>[\w.]+))?")


class DatasetTable(Table):
    """One split of a dataset."""

    STORED_NAME = "DatasetTable"

    def __init__(self, name: str, dataset: Any, column_spec: ColumnSpec) -> None:
        super().__init__(name)
        self._dataset = dataset.with_format(None)
        self.select_columns(column_spec, self.iter_rows(), dataset.column_names)

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        dataset = self._dataset.select_columns(self.required_columns) if selected_only else self._dataset
        batch_size = SELECTED_COLUMNS_BATCH_SIZE if selected_only else ALL_COLUMNS_BATCH_SIZE
        return iter_arrow_rows(dataset.with_format("arrow").iter(batch_size))


def is_saved_dataset(directory: Path) -> bool:
    return (directory / "dataset_dict.json").is_file() or (directory / "state.json").is_file()


def load_splits(data: str) -> dict[str, Any]:
    """Returns the splits by their names in the dataset, or {`UNSPLIT_NAME`: dataset} if it has no splits.

    `data` is a directory or "owner/name[:configuration][#split]".
    """
    dataset_id = _DATASET_ID.fullmatch(data)
    path = Path(data).expanduser()
    is_file_name = files.get_extension(path) in (*DATA_EXTENSIONS, ".src", ".source")
    if not is_saved_dataset(path) and (not dataset_id or is_file_name or path.parent.is_dir()):
        hint = "" if path.suffix else " (a Hugging Face dataset is named owner/name)"
        raise InputError(f"{data}: no such file or directory{hint}")
    import datasets

    try:
        if not dataset_id or is_saved_dataset(path):
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = _load_from_hub(dataset_id["repository"], dataset_id["configuration"], dataset_id["split"])
    except Exception as error:  # the Hub, HTTP and Arrow libraries have no common exception class
        cause = " ".join(str(error).split())[:300]
        prefix = "" if path.exists() else "no such file or directory, and "
        raise InputError(f"{data}: {prefix}cannot be loaded as a Hugging Face dataset: {cause}") from error
    return {UNSPLIT_NAME: dataset} if isinstance(dataset, datasets.Dataset) else dict(dataset)


def _load_from_hub(repository: str, configuration: str | None, split: str | None) -> Any:
    """Probes the Hub first: in an outage, `load_dataset` would retry for minutes before it reads its cache."""
    import datasets
    import huggingface_hub

    if not (huggingface_hub.constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE):
        try:
            huggingface_hub.dataset_info(repository, timeout=TIMEOUT_SECONDS)
        except Exception:
            datasets.config.HF_HUB_OFFLINE = True  # `load_dataset` has no parameter for offline mode
            try:
                with contextlib.suppress(ConnectionError):  # a cache miss: re-raise the probe's more specific error
                    return datasets.load_dataset(repository, configuration, split=split)
            finally:
                datasets.config.HF_HUB_OFFLINE = False
            raise
    return datasets.load_dataset(repository, configuration, split=split)
