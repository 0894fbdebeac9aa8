"""The in-process teacher backend: int8 CTranslate2 for plain greedy decoding on a CPU, else transformers."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from winsum.modeling.runtime.precision import select_precision
from winsum.modeling.runtime.shapes import batch_by_descending_length
from winsum.trainer.teacher.pretrained import PretrainedTeacher, is_plain_greedy
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.schema import TRUNCATED, Reply, ReplyCallback

_CTRANSLATE2_COMPUTE_TYPE = "int8"
# Input tokens per batch, including padding.
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 32768

TokenBatch = list[list[int]]  # unpadded token ids, one list per text


class LocalBackend:
    def __init__(
        self,
        teacher: PretrainedTeacher,
        prompt: Prompt,
        device: torch.device,
        is_fine_tuned: bool = False,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._check_stop = check_stop
        self._teacher = teacher
        self._prompt = prompt
        self._device = device
        use_bf16 = device.type == "cuda" and select_precision("auto", device) == "bf16"  # T5 overflows in fp16
        self._model: Any = teacher.load_model(torch.bfloat16 if use_bf16 else torch.float32).to(device)
        config = self._model.generation_config
        # A fine-tuned model has learned the length of the gold summaries, which a minimum would override.
        if is_fine_tuned or max(config.min_length or 0, config.min_new_tokens or 0) >= prompt.max_tokens:
            config.min_length = 0
            config.min_new_tokens = None
            config.length_penalty = 1.0
        config.max_length = None  # prompt.max_tokens replaces it
        self._beam_size = config.num_beams or 1
        configured_ids = config.eos_token_id
        if not isinstance(configured_ids, list):
            configured_ids = [configured_ids]
        self._eos_token_ids = {*configured_ids, teacher.tokenizer.eos_token_id} - {None}
        # CTranslate2's beam search and penalties are defined differently from those of transformers.
        use_ctranslate2 = device.type == "cpu" and is_plain_greedy(config)
        self._ctranslate2_model: Any = _convert_to_ctranslate2(teacher, self._model) if use_ctranslate2 else None
        if self._ctranslate2_model:
            del self._model

    def generate_replies(self, texts: Sequence[str], on_reply: ReplyCallback) -> None:
        input_ids = self._teacher.encode_inputs(self._prompt, texts)
        batch_tokens = _CPU_BATCH_TOKENS if self._device.type == "cpu" else _GPU_BATCH_TOKENS
        row_batches = batch_by_descending_length(
            input_ids, range(len(input_ids)), lambda max_length: max(1, batch_tokens // (max_length * self._beam_size))
        )
        generate = self._generate_with_ctranslate2 if self._ctranslate2_model else self._generate_with_transformers
        output_batches = generate([[input_ids[row] for row in rows] for rows in row_batches])
        for rows, output_batch in zip(row_batches, output_batches, strict=True):
            for row, output_ids in zip(rows, output_batch, strict=True):
                eos_index = next(
                    (index for index, token_id in enumerate(output_ids) if token_id in self._eos_token_ids), None
                )
                if eos_index is None:
                    on_reply(texts[row], Reply("", TRUNCATED))
                else:
                    on_reply(texts[row], Reply(self._teacher.decode_completion(output_ids[:eos_index])))
            self._check_stop()

    def _generate_with_transformers(self, batches: list[TokenBatch]) -> Iterator[TokenBatch]:
        tokenizer = self._teacher.tokenizer
        for batch in batches:
            inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(self._device)
            output_ids = self._model.generate(
                **inputs,
                do_sample=False,
                num_return_sequences=1,
                max_new_tokens=self._prompt.max_tokens,
                eos_token_id=sorted(self._eos_token_ids),
                forced_eos_token_id=None,  # a forced EOS would hide truncation at max_new_tokens
                pad_token_id=tokenizer.pad_token_id,
            )
            # A causal model's output starts with its input; a sequence-to-sequence model's with the start token.
            prefix_length = inputs.input_ids.shape[1] if self._teacher.is_chat else 1
            yield output_ids[:, prefix_length:].tolist()

    def _generate_with_ctranslate2(self, batches: list[TokenBatch]) -> Iterator[TokenBatch]:
        """Keeps one batch per thread in flight, plus one queued, so that a stop request discards little work."""
        tokenizer = self._teacher.tokenizer
        max_tokens = self._prompt.max_tokens
        options = {
            "beam_size": 1,
            "end_token": sorted(self._eos_token_ids),
            "return_end_token": True,
            "asynchronous": True,
        }

        def submit_batch(batch: TokenBatch) -> list[Any]:
            tokens = list(map(tokenizer.convert_ids_to_tokens, batch))
            if self._teacher.is_chat:
                return self._ctranslate2_model.generate_batch(
                    tokens, max_length=max_tokens, include_prompt_in_result=False, **options
                )
            return self._ctranslate2_model.translate_batch(
                tokens, max_decoding_length=max_tokens, min_decoding_length=0, max_input_length=0, **options
            )

        thread_count = torch.get_num_threads()
        pending = [submit_batch(batch) for batch in batches[:thread_count]]
        for next_index in range(thread_count, thread_count + len(batches)):
            if next_index < len(batches):
                pending.append(submit_batch(batches[next_index]))
            results = [future.result() for future in pending.pop(0)]
            if self._teacher.is_chat:
                yield [result.sequences_ids[0] for result in results]
            else:
                yield [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]


def _convert_to_ctranslate2(teacher: PretrainedTeacher, model: Any) -> Any:
    """Returns None if CTranslate2 is not installed or does not support the architecture of `model`."""
    if not importlib.util.find_spec("ctranslate2"):
        return None
    import ctranslate2

    class LoadedModelConverter(ctranslate2.converters.TransformersConverter):
        def load_model(self, *_: Any, **__: Any) -> Any:
            return model

    with tempfile.TemporaryDirectory() as directory:
        try:
            LoadedModelConverter(teacher.name).convert(directory, quantization=_CTRANSLATE2_COMPUTE_TYPE, force=True)
        except (ValueError, NotImplementedError):
            return None
        model_class = ctranslate2.Generator if teacher.is_chat else ctranslate2.Translator
        return model_class(
            directory, compute_type=_CTRANSLATE2_COMPUTE_TYPE, inter_threads=torch.get_num_threads(), intra_threads=1
        )
