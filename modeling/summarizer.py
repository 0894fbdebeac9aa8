"""The public inference API. Imports torch only for a model that is not an ONNX export."""

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, cast, overload

import numpy as np

from winsum.errors import FULL_INSTALL_HINT, InputError, require_dependency
from winsum.modeling.results import GenerationOutput, Result, SearchOutput, build_output, rank_hypotheses
from winsum.modeling.runtime.shapes import batch_by_descending_length, split_padded_batch
from winsum.modeling.search.beam_search import BeamSearch
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.runtime import SearchRuntime, SearchSteps
from winsum.modeling.serialization.bundle import ModelBundle
from winsum.modeling.serialization.hub import push_model
from winsum.modeling.serialization.model_directory import read_config, resolve_model_directory
from winsum.modeling.settings import SearchSettings
from winsum.modeling.text.fields import format_cell, join_fields
from winsum.modeling.text.tokenizer import MAX_TOKEN_LENGTH

_STREAM_CHUNK_SIZE = 8192  # texts that `stream` buffers and sorts by length
_MAX_BATCHES_PER_TASK = 4
_MIN_TEXTS_FOR_TWO_TASKS = 48
# Limits of the default batch size: texts * beam_size, and texts * padded source length.
_MAX_CPU_BATCH_HYPOTHESES = 512
_MAX_GPU_BATCH_HYPOTHESES = 4096
_MAX_CPU_BATCH_TOKENS = 1 << 15
_MAX_GPU_BATCH_TOKENS = 1 << 19
_MIN_RETAINED_CHARACTERS = 1 << 14  # of a long text; the spelling of a name may come from beyond max_source_length


class _CancellableRuntime:
    """A `SearchRuntime` proxy that raises `CancelledError` before a search step if `is_cancelled()` is true."""

    def __init__(self, runtime: SearchRuntime, is_cancelled: Callable[[], bool]) -> None:
        self._runtime = runtime
        self._is_cancelled = is_cancelled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    @property
    def steps(self) -> SearchSteps:
        if self._is_cancelled():
            raise CancelledError
        return self._runtime.steps


class Summarizer:
    """Summarizes texts with a trained model. The keyword arguments `search` are fields of `SearchSettings`."""

    def __init__(
        self, bundle: ModelBundle, runtime: SearchRuntime | None = None, directory: Path | None = None
    ) -> None:
        """If `runtime` is None, `bundle.model` runs eagerly in torch, with its current device, dtype and mode."""
        if runtime is None:
            from winsum.modeling.search.torch_runtime import TorchRuntime

            runtime = TorchRuntime(bundle.model, ConstraintTables.from_tokenizer(bundle.tokenizer, bundle.lexicon))
        self.bundle = bundle
        self.runtime = runtime
        self._directory = directory

    @classmethod
    def from_pretrained(
        cls, path: str | Path, device: Any = None, precision: str = "auto", cuda_graphs: bool | None = None
    ) -> "Summarizer":
        """Loads a trained or exported model. `path` is a directory or a repository id on the Hugging Face Hub."""
        directory = resolve_model_directory(path).absolute()
        config = read_config(directory)
        if config.export_checksums:
            with require_dependency("an exported model", "pip install -r requirements.txt from its directory"):
                from winsum.modeling.onnx.runtime import load_exported_model

            return cls(*load_exported_model(directory, config, device, precision, cuda_graphs), directory)
        with require_dependency(f"{path} is not an export, and so", FULL_INSTALL_HINT):
            from winsum.modeling.loading import load_torch_model

        return cls(*load_torch_model(directory, device, precision, cuda_graphs), directory)

    def push_to_hub(
        self, repo_id: str, private: bool = True, token: str | None = None, commit_message: str = "Upload the model"
    ) -> str:
        """Uploads the model files from the directory that `from_pretrained` loaded. Returns the repository URL."""
        if self._directory is None:
            raise InputError("push_to_hub requires a Summarizer that was created by from_pretrained")
        return push_model(self._directory, repo_id, private, token, commit_message)

    def with_cancellation(self, is_cancelled: Callable[[], bool]) -> "Summarizer":
        """Returns a view of this model whose calls raise `concurrent.futures.CancelledError` once `is_cancelled()`.

        Worker threads call `is_cancelled` before each decoder step.
        """
        runtime = cast(SearchRuntime, _CancellableRuntime(self.runtime, is_cancelled))
        return Summarizer(self.bundle, runtime, self._directory)

    def __getstate__(self) -> dict[str, Any]:
        """Omits `bundle.model`, which the runtime pickles."""
        return vars(self) | {"bundle": dataclasses.replace(self.bundle, model=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.bundle.model = self.runtime.model

    @overload
    def summarize(self, texts: str | Mapping[str, Any], **search: Any) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def summarize(self, texts: Iterable[Any], **search: Any) -> list[str]: ...

    def summarize(self, texts: str | Iterable[Any], **search: Any) -> str | list[str]:
        """Returns a string for one text, and a list in input order for an iterable. A blank or null text gives ""."""
        summaries = [result.candidates[0].text for result in self.stream(texts, confidence=False, **search)]
        return summaries[0] if _is_single_input(texts) else summaries

    def generate(self, texts: Iterable[Any], *, confidence: bool = True, **search: Any) -> list[Result]:
        """Returns each text's `n_best` candidates with scores, and the flags and confidence of the best candidate."""
        return list(self.stream(texts, confidence=confidence, **search))

    def stream(self, texts: Iterable[Any], *, confidence: bool = True, **search: Any) -> Iterator[Result]:
        """Yields the results of `generate` lazily, in bounded memory."""
        has_fields = bool(self.bundle.fields)
        if isinstance(texts, bytes) or hasattr(texts, "columns") or (isinstance(texts, Mapping) and not has_fields):
            expected = "a mapping for each row" if has_fields else "one column of strings"
            raise InputError(f"expected texts, not a {type(texts).__name__}; pass {expected}")
        settings = self.resolve_search_settings(search)
        inputs = iter([texts] if _is_single_input(texts) else texts)
        while chunk := list(map(self.format_input, itertools.islice(inputs, _STREAM_CHUNK_SIZE))):
            yield from (
                output.result for output in self.generate_outputs(chunk, settings, confidence, normalized=False)
            )

    def resolve_search_settings(self, overrides: Mapping[str, Any]) -> SearchSettings:
        """Returns the model's saved search settings with `overrides` applied."""
        saved_settings = self.bundle.search_settings
        settings = saved_settings.apply_overrides(overrides) if overrides else saved_settings
        if settings.length != "usual" and not self.bundle.model.settings.length_control:
            raise InputError(
                f"--length {settings.length} requires a model trained with --length-control; "
                "retrain this model, or fine-tune it with --init-from"
            )
        return settings

    def format_input(self, item: Any) -> str:
        """Converts one input to the source text. For a model with fields, `item` maps each field name to a value."""
        field_names = self.bundle.fields
        if not field_names or item is None:
            return _convert_to_text(item)
        if missing := [name for name in field_names if not isinstance(item, Mapping) or name not in item]:
            raise InputError(
                f"this model expects a mapping with the fields {field_names}, and {missing[0]!r} is missing"
            )
        return join_fields(field_names, [_convert_to_text(item[name]) for name in field_names])

    def generate_outputs(
        self, texts: Sequence[str], settings: SearchSettings, compute_confidence: bool = True, normalized: bool = True
    ) -> list[GenerationOutput]:
        """Runs beam search in batches of similar length, and returns the outputs in input order.

        `compute_confidence` adds `mean_log_prob` and the confidence. `normalized` skips `Tokenizer.clean_text`.
        Texts are assigned to tasks by character count, so that one task tokenizes while another decodes.
        """
        order = sorted(range(len(texts)), key=lambda row: -len(texts[row]))
        task_size = self._compute_task_size(len(texts), settings)
        tasks = [[texts[row] for row in order[start : start + task_size]] for start in range(0, len(texts), task_size)]
        run_task = functools.partial(self._run_task, settings, compute_confidence, normalized)
        outputs = itertools.chain.from_iterable(self.runtime.map_tasks(run_task, tasks))
        output_by_row = dict(zip(order, outputs, strict=True))
        return [output_by_row[row] for row in range(len(texts))]

    def _compute_task_size(self, text_count: int, settings: SearchSettings) -> int:
        """Returns the texts per task: several batches if that leaves at least four tasks, else one batch."""
        batch_size = self._get_max_batch_size(settings)
        task_size = batch_size * min(max(text_count // (4 * batch_size), 1), _MAX_BATCHES_PER_TASK)
        if _MIN_TEXTS_FOR_TWO_TASKS <= text_count < 2 * task_size and not (self.runtime.on_gpu or settings.batch_size):
            return -(-text_count // 2)  # two equal tasks, for two CPU workers
        return task_size

    def _run_task(
        self, settings: SearchSettings, compute_confidence: bool, normalized: bool, texts: list[str]
    ) -> list[GenerationOutput]:
        bundle = self.bundle
        # Post-processing scans a text once per summary word, so its cost must not grow with the unread remainder.
        max_characters = max(_MIN_RETAINED_CHARACTERS, (bundle.max_source_length + 2) * MAX_TOKEN_LENGTH)
        texts = [(text if normalized else bundle.tokenizer.clean_text(text))[:max_characters] for text in texts]
        encoded = bundle.tokenizer.encode_cleaned(texts, bundle.max_source_length)
        sources = encoded.get_rows()
        search_outputs = [SearchOutput([], 0, 0)] * len(texts)  # kept for empty sources, which are in no batch
        for rows in self._create_batches(sources, settings):
            batch_outputs = self._search_batch([sources[row] for row in rows], settings, compute_confidence)
            for row, search_output in zip(rows, batch_outputs, strict=True):
                search_outputs[row] = search_output
        return [
            build_output(bundle, settings, text, source_ids, truncated, search_output, compute_confidence)
            for text, source_ids, truncated, search_output in zip(
                texts, sources, encoded.truncated.tolist(), search_outputs, strict=True
            )
        ]

    def _search_batch(
        self, sources: list[np.ndarray], settings: SearchSettings, compute_confidence: bool
    ) -> list[SearchOutput]:
        search = BeamSearch(self.runtime, sources, settings)
        with self.runtime.lock:
            rankings = list(map(functools.partial(rank_hypotheses, self.bundle), search.find_hypotheses(), sources))
            best_ids = [ranking[0].packed_ids if ranking else [] for ranking in rankings]
            mean_log_probs = search.compute_mean_log_probs(best_ids) if compute_confidence else [None] * len(sources)
        return list(map(SearchOutput, rankings, search.word_counts, search.unknown_word_counts, mean_log_probs))

    def _get_max_batch_size(self, settings: SearchSettings) -> int:
        max_hypotheses = _MAX_GPU_BATCH_HYPOTHESES if self.runtime.on_gpu else _MAX_CPU_BATCH_HYPOTHESES
        return settings.batch_size or max(1, max_hypotheses // settings.beam_size)

    def _create_batches(self, sources: list[np.ndarray], settings: SearchSettings) -> list[list[int]]:
        """Batches the indices of non-empty sources, longest first, so that an out-of-memory error occurs early."""
        max_tokens = _MAX_GPU_BATCH_TOKENS if self.runtime.on_gpu else _MAX_CPU_BATCH_TOKENS

        def get_batch_size(source_length: int) -> int:
            limit = min(max(1, max_tokens // source_length), self._get_max_batch_size(settings))
            return settings.batch_size or 1 << (limit.bit_length() - 1)  # rounded down to a power of two

        non_empty_rows = (row for row, source in enumerate(sources) if len(source))
        batches = batch_by_descending_length(sources, non_empty_rows, get_batch_size)
        if self.runtime.on_gpu or settings.batch_size:
            return batches
        return [part for rows in batches for part in split_padded_batch(sources, rows, self.runtime.batch_overhead)]


def _is_single_input(texts: Any) -> bool:
    return isinstance(texts, str | Mapping) or not isinstance(texts, Iterable)


def _convert_to_text(value: Any) -> str:
    """Converts a table cell to a string. None, NaN and pandas.NA give ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Number):
        return format_cell(value)
    if value is None or type(value).__name__ == "NAType":
        return ""
    raise InputError(f"expected a text, not a {type(value).__name__}")
