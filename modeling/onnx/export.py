"""Writes the directory of `winsum export`."""

import hashlib
import importlib.metadata
import io
from pathlib import Path

import numpy as np

from winsum.modeling.onnx.tracing import trace_graphs
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.schema import BEAM_STEP_GRAPH, GRAPH_FILENAMES, TABLES_FILENAME, flatten_tables
from winsum.modeling.serialization.hub import read_model_card
from winsum.modeling.serialization.model_directory import MODEL_CARD_FILE
from winsum.modeling.serialization.weights import TorchBundle

# The graphs are optimized for the installed ONNX Runtime version, so it is the minimum; later versions load them too.
_REQUIREMENTS = """\
onnxruntime>={onnxruntime}
numpy
sentencepiece>=0.2
msgspec>=0.23
regex
icu4py>=1.2
# winsum summarize
filelock>=4.7
ijson>=3.6
tqdm
xxhash
"""
_DOCKERFILE = """\
# First, in a clone of winsum: pip wheel --no-deps --wheel-dir THIS_DIRECTORY .
FROM python:3.14-slim
COPY . /model
RUN pip install --no-cache-dir -r /model/requirements.txt aiohttp uvloop
RUN pip install --no-cache-dir --no-deps /model/winsum-*.whl
USER nobody
EXPOSE 8000
CMD ["winsum", "serve", "--model", "/model", "--host", "0.0.0.0", "--port", "8000"]
"""
_MODEL_CARD_SECTION = """
## Without torch

This directory is an export for ONNX Runtime. It needs only `pip install -r requirements.txt` from here, and
`pip install --no-deps .` in the clone; add `huggingface_hub` to load it by name, and `aiohttp uvloop` to serve it.
"""


class Exporter:
    """Traces the fp32 graphs once, in the constructor. `model_directory` provides the model card."""

    def __init__(self, bundle: TorchBundle, model_directory: Path) -> None:
        self._bundle = bundle
        self._tables = ConstraintTables.from_tokenizer(bundle.tokenizer, bundle.lexicon)
        self._model_card = read_model_card(model_directory)
        tables_file = io.BytesIO()
        np.savez(tables_file, **flatten_tables(self._tables))
        self._fp32_files = trace_graphs(bundle.model, self._tables, GRAPH_FILENAMES)
        self._fp32_files[TABLES_FILENAME] = tables_file.getvalue()

    def write_directory(self, directory: Path, int8: bool) -> None:
        """`int8` quantizes only the beam step; encoding and scoring stay in fp32."""
        model = self._bundle.model
        files = dict(self._fp32_files)
        if int8:
            files |= trace_graphs(model, self._tables, [BEAM_STEP_GRAPH], int8=True)
        checksums = {filename: hashlib.sha256(content).hexdigest() for filename, content in files.items()}
        text_files = {
            "requirements.txt": _REQUIREMENTS.format(onnxruntime=importlib.metadata.version("onnxruntime")),
            "Dockerfile": _DOCKERFILE,
            MODEL_CARD_FILE: self._model_card + _MODEL_CARD_SECTION,
        }
        files |= {filename: text.encode() for filename, text in text_files.items()}
        files |= self._bundle.serialize_files(model.settings, checksums)
        for filename, content in files.items():
            (directory / filename).write_bytes(content)
