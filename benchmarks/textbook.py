"""The baseline: winsum's architecture in textbook PyTorch, without the document vector and the copy cues.

It uses a packed `nn.LSTM`, an eager decoder loop over masked rows, autocast, and the default optimizer.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from winsum.modeling.ops.decoder.types import POINTER_SIZE
from winsum.modeling.settings import ModelSettings
from winsum.modeling.text.token_ids import END_ID, FORM_COUNT, PAD_ID, START_ID, pad_rows


class TextbookModel(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int) -> None:
        super().__init__()
        size = 2 * settings.hidden_size
        self.half_width = settings.half_width
        self.embedding = nn.Embedding(vocab_size, settings.embedding_size)
        self.dropout = nn.Dropout(settings.dropout)
        self.encoder = nn.LSTM(settings.embedding_size, settings.hidden_size, bidirectional=True, batch_first=True)
        self.cell = nn.LSTMCell(settings.embedding_size + size, size)
        self.query = nn.Linear(size, size, bias=False)
        self.gate = nn.Linear(2 * size, 1)
        self.pointer_query = nn.Linear(size, POINTER_SIZE, bias=False)
        self.pointer_key = nn.Linear(size, POINTER_SIZE, bias=False)
        attentional_size = settings.embedding_size if settings.tie_embeddings else size
        self.attentional = nn.Linear(2 * size, attentional_size)
        self.vocab = nn.Linear(attentional_size, vocab_size)
        if settings.tie_embeddings:
            self.vocab.weight = self.embedding.weight

    def forward(self, source: Tensor, host_lengths: Tensor, target: Tensor) -> Tensor:
        """The mean loss of `target` [B, T + 1], which begins with the start token, given `source` [B, S]."""
        packed = pack_padded_sequence(self.dropout(self.embedding(source)), host_lengths, True, enforce_sorted=False)
        packed_states, (final_states, _) = self.encoder(packed)
        states = pad_packed_sequence(packed_states, batch_first=True, total_length=source.shape[1])[0]
        keys = self.pointer_key(states)
        positions = torch.arange(source.shape[1], device=source.device)
        hidden = cell = torch.cat(list(final_states), 1)
        context = torch.zeros_like(hidden)
        losses = []
        for input_ids, target_ids in zip(target.T[:-1], target.T[1:], strict=True):
            hidden, cell = self.cell(torch.cat([self.dropout(self.embedding(input_ids)), context], 1), (hidden, cell))
            pointer = (keys @ self.pointer_query(hidden)[..., None])[..., 0].float()
            pointer = pointer.masked_fill(source == PAD_ID, -torch.inf).softmax(1)
            in_window = ((positions - pointer.argmax(1, keepdim=True)).abs() <= self.half_width) & (source != PAD_ID)
            window_pointer = pointer * in_window
            center = (window_pointer * positions).sum(1, keepdim=True) / window_pointer.sum(1, keepdim=True)
            scores = (states @ self.query(hidden)[..., None])[..., 0] - 2 * (
                (positions - center) / self.half_width
            ) ** 2
            weights = scores.masked_fill(~in_window, -torch.inf).softmax(1)
            context = (weights[:, None].to(states.dtype) @ states)[:, 0]
            features = self.dropout(torch.cat([hidden, context], 1))
            gate = self.gate(features).float().sigmoid()
            vocab_probs = gate * self.vocab(self.attentional(features).tanh()).float().softmax(1)
            probabilities = vocab_probs.scatter_add(1, source, (1 - gate) * pointer)
            losses.append(-(probabilities.gather(1, target_ids[:, None])[:, 0] + 1e-12).log() * (target_ids != PAD_ID))
        return torch.stack(losses).sum() / (target[:, 1:] != PAD_ID).sum()


def create_textbook_step(
    settings: ModelSettings, vocab_size: int, device: torch.device, dtype: torch.dtype
) -> Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]:
    """Returns a function that trains on one batch of sources and targets, in bf16 or fp32."""
    model = TextbookModel(settings, vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def run_step(sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
        targets = [np.concatenate([[START_ID * FORM_COUNT], target, [END_ID * FORM_COUNT]]) for target in targets]
        source, target = (
            torch.from_numpy(pad_rows(rows, max(map(len, rows))) // FORM_COUNT) for rows in (sources, targets)
        )
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(source.to(device), torch.tensor([len(row) for row in sources]), target.to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step
