"""Dynamic batching of concurrent requests. An idle worker takes the queued requests without waiting for more."""

import asyncio
import dataclasses
import itertools
import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING

from winsum.launch.serve.messages import RequestOptions, Text

if TYPE_CHECKING:
    from winsum.modeling.results import Result
    from winsum.modeling.summarizer import Summarizer


@dataclass(eq=False, repr=False, slots=True)
class _Job:
    texts: list[Text]
    options: RequestOptions
    future: "asyncio.Future[list[Result]]"


_Outcomes = list[tuple[_Job, "list[Result] | Exception"]]


class DynamicBatcher:
    """Worker threads dequeue batches themselves, so a busy event loop never leaves the model idle."""

    def __init__(self, summarizer: "Summarizer", max_batch_size: int, max_batch_tokens: int, worker_count: int) -> None:
        self._summarizer = summarizer
        self._max_batch_size = max_batch_size
        self._max_batch_tokens = max_batch_tokens
        self._loop = asyncio.get_running_loop()
        self._queue: dict[_Job, None] = {}  # an ordered set, oldest first
        self._condition = threading.Condition()
        self._is_closed = False
        self.pending_text_count = 0  # queued or running, even if cancelled; only the event loop updates it
        self._workers = [threading.Thread(target=self._run_worker, name="winsum-serve") for _ in range(worker_count)]
        for worker in self._workers:
            worker.start()

    async def generate_results(self, texts: list[Text], options: RequestOptions) -> "list[Result]":
        """Cancellation removes the job from the queue. A running batch stops once all of its jobs are cancelled."""
        job = _Job(texts, options, self._loop.create_future())
        with self._condition:
            self._queue[job] = None
            self._condition.notify()
        self.pending_text_count += len(texts)
        try:
            return await job.future
        except asyncio.CancelledError:
            with self._condition:
                if job in self._queue:
                    del self._queue[job]
                    self.pending_text_count -= len(texts)
            raise

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for worker in self._workers:
            worker.join()

    def _run_worker(self) -> None:
        while batch := self._dequeue_batch():
            self._loop.call_soon_threadsafe(self._resolve_futures, self._summarize_batch(batch))

    def _dequeue_batch(self) -> list[_Job]:
        """Returns the oldest job and later jobs with equal options, within the batch limits; [] after `close`."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return []
            batch: list[_Job] = []
            text_count = 0
            for job in self._queue:
                if not batch or job.options == batch[0].options:
                    text_count += len(job.texts)
                    token_count = text_count * job.options.tokens_per_text
                    if batch and (text_count > self._max_batch_size or token_count > self._max_batch_tokens):
                        break
                    batch.append(job)
            for job in batch:
                del self._queue[job]
            return batch

    def _summarize_batch(self, batch: list[_Job]) -> _Outcomes:
        search_settings, include_scores = batch[0].options
        texts = [text for job in batch for text in job.texts]
        summarizer = self._summarizer.with_cancellation(lambda: all(job.future.cancelled() for job in batch))
        try:
            overrides = dataclasses.asdict(search_settings)
            results = iter(summarizer.generate(texts, confidence=include_scores, **overrides))
            return [(job, list(itertools.islice(results, len(job.texts)))) for job in batch]
        except Exception as error:
            if len(batch) == 1 or isinstance(error, CancelledError):
                return [(job, error) for job in batch]
        midpoint = len(batch) // 2  # bisection isolates the failing request, so that the others succeed
        return self._summarize_batch(batch[:midpoint]) + self._summarize_batch(batch[midpoint:])

    def _resolve_futures(self, outcomes: _Outcomes) -> None:
        for job, outcome in outcomes:
            self.pending_text_count -= len(job.texts)
            if job.future.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)
