"""The metrics history, `metrics.jsonl`: one JSON object per line, each with an integer `step`."""

import json
import math
from pathlib import Path
from typing import Any

from winsum.atomic import SHARED_FILE_MODE, write_atomically


def read_history(path: Path) -> list[dict[str, Any]]:
    """Returns the valid rows of `path`. Skips other lines, since a killed run can leave a truncated one."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


def truncate_history(path: Path, step: int) -> list[dict[str, Any]]:
    """Deletes the rows after `step`, which a resumed run logs again, and returns the rest. `step=0` deletes all."""
    retained_rows = [row for row in read_history(path) if step and row["step"] <= step]
    write_atomically(path, b"".join(map(_serialize_row, retained_rows)), SHARED_FILE_MODE)
    return retained_rows


def append_metrics(path: Path, step: int, metrics: dict[str, float]) -> None:
    with path.open("ab") as file:
        file.write(_serialize_row({"step": step} | metrics))


def _serialize_row(row: dict[str, Any]) -> bytes:
    """Returns one JSON line. NaN and infinity are invalid in JSON, so they are written as null."""
    finite_row = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(finite_row, default=float).encode() + b"\n"
