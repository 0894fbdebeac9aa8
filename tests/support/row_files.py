"""Writing the input files and reading the output files of batch inference."""

import csv
import gzip
import json

import pyarrow.parquet as pq


def generate_texts(count):
    words = ["great", "coffee", "stale", "tea", "love", "the", "price", "awful", "fresh", "cookies", "was"]
    return [" ".join(words[(row * step) % len(words)] for step in range(1, 3 + row % 7)) for row in range(count)]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_json_lines(path, records):
    return write_lines(path, map(json.dumps, records))


def parse_json_lines(content):
    return [json.loads(line) for line in content.splitlines()]


def read_rows(path):
    """Returns the rows of `path` as dictionaries. The extension selects the format."""
    match path.suffix.lower():
        case ".jsonl":
            return parse_json_lines(path.read_bytes())
        case ".gz":
            return parse_json_lines(gzip.decompress(path.read_bytes()))
        case ".json":
            return json.loads(path.read_bytes())
        case ".parquet":
            return pq.read_table(path).to_pylist()
        case extension:
            with path.open(encoding="utf-8-sig", newline="") as file:
                return list(csv.DictReader(file, delimiter={".csv": ",", ".tsv": "\t"}[extension]))
