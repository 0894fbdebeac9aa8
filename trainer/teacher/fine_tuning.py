"""Fine-tuning a small sequence-to-sequence teacher on the gold pairs, so that it matches their length and style."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from winsum.atomic import create_directory_atomically
from winsum.modeling.runtime.precision import select_precision
from winsum.progress import create_progress_bar
from winsum.trainer.teacher.pretrained import PretrainedTeacher
from winsum.trainer.teacher.prompts import Pair, Prompt

# Outside these limits, the teacher is fine-tuned only if teacher_steps is set.
_MIN_PAIR_COUNT = 16
_MAX_PARAMETER_COUNT = 1e9

_BATCH_SIZE = 8
_EPOCH_COUNT = 3
_LEARNING_RATE = 3e-4
_MICRO_BATCH_TOKENS = 1024  # bounds activation memory
_MIN_TARGET_TOKEN_LIMIT = 256  # the weights are reused after teacher_max_tokens changes
_IGNORE_INDEX = -100  # the label that transformers excludes from the loss

# Compute budgets of a few minutes, in parameters times input tokens.
_CPU_COMPUTE_BUDGET = 1.3e13
_GPU_COMPUTE_BUDGET = 3e15


def compute_default_steps(
    teacher: PretrainedTeacher, prompt: Prompt, pairs: Sequence[Pair], device: torch.device
) -> int:
    """Returns the steps of _EPOCH_COUNT epochs, capped by the compute budget of `device`; 0 disables fine-tuning."""
    with torch.device("meta"):
        parameter_count = transformers.AutoModelForSeq2SeqLM.from_config(teacher.config).num_parameters()
    if len(pairs) < _MIN_PAIR_COUNT or parameter_count > _MAX_PARAMETER_COUNT:
        return 0
    mean_input_length = np.mean(list(map(len, teacher.encode_inputs(prompt, [text for text, _ in pairs]))))
    compute_budget = _CPU_COMPUTE_BUDGET if device.type == "cpu" else _GPU_COMPUTE_BUDGET
    max_example_count = compute_budget / (parameter_count * mean_input_length)
    return math.ceil(min(_EPOCH_COUNT * len(pairs), max_example_count) / _BATCH_SIZE)


def fine_tune_teacher(
    teacher: PretrainedTeacher,
    prompt: Prompt,
    pairs: Sequence[Pair],
    step_count: int,
    device: torch.device,
    output_directory: Path,
    check_stop: Callable[[], None],
) -> None:
    """Trains for `step_count` steps, then saves the model and its tokenizer atomically as `output_directory`."""
    # The model stays in eval mode: with dropout in the teacher, the student's summaries are more generic.
    model = teacher.load_model(torch.float32).to(device)
    tokenizer = teacher.tokenizer
    rng = np.random.default_rng(0)
    pairs = [pairs[row] for row in rng.permutation(len(pairs))[: step_count * _BATCH_SIZE].tolist()]
    input_ids = teacher.encode_inputs(prompt, [text for text, _ in pairs])
    summaries = [summary for _, summary in pairs]
    max_target_tokens = max(prompt.max_tokens, _MIN_TARGET_TOKEN_LIMIT)
    target_ids = tokenizer(text_target=summaries, truncation=True, max_length=max_target_tokens).input_ids
    batches = _sample_batches(np.array(list(map(len, input_ids))), step_count, rng)
    # Freeze the embeddings, because the pairs cover only a small fraction of the vocabulary.
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.requires_grad_(False)
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable_parameters, _LEARNING_RATE, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, step_count // 20, step_count)
    use_bf16 = select_precision("auto", device) == "bf16"  # T5 overflows in fp16
    with create_progress_bar("Fine-tuning the teacher", step_count, "steps") as progress_bar:
        for rows in batches:
            check_stop()
            input_token_count = sum(len(input_ids[row]) for row in rows)
            target_token_count = sum(len(target_ids[row]) for row in rows)
            micro_batch_count = min(len(rows), math.ceil(input_token_count / _MICRO_BATCH_TOKENS))
            # Gradient accumulation: each micro-batch's loss is weighted by its fraction of target_token_count.
            for micro_batch in np.array_split(rows, micro_batch_count):
                inputs, targets = (
                    tokenizer.pad({"input_ids": [sequences[row] for row in micro_batch]}, return_tensors="pt").to(
                        device
                    )
                    for sequences in (input_ids, target_ids)
                )
                labels = targets.input_ids.masked_fill(targets.attention_mask == 0, _IGNORE_INDEX)
                with torch.autocast(device.type, torch.bfloat16, use_bf16):
                    loss = model(**inputs, labels=labels, use_cache=False).loss
                (loss * targets.attention_mask.sum() / target_token_count).backward()
            torch.nn.utils.clip_grad_norm_(trainable_parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            progress_bar.update()
    with create_directory_atomically(output_directory) as temporary_directory:
        model.save_pretrained(temporary_directory)
        tokenizer.save_pretrained(temporary_directory)


def _sample_batches(input_lengths: np.ndarray, step_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns `step_count` batches of row indices, bucketed by length. A 10% jitter varies them between epochs."""
    batches: list[np.ndarray] = []
    while len(batches) < step_count:
        order = np.argsort(input_lengths * rng.uniform(0.9, 1.1, len(input_lengths)))
        epoch_batches = np.array_split(order, math.ceil(len(order) / _BATCH_SIZE))
        batches += [epoch_batches[index] for index in rng.permutation(len(epoch_batches))]
    return batches[:step_count]
