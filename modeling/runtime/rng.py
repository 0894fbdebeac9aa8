"""Random number generators. On a CPU they are thread-local, so concurrent micro-batches are reproducible."""

import threading

import torch
from torch import Tensor

_thread_state = threading.local()


def seed_thread_generator(seed: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        _thread_state.generator = torch.Generator().manual_seed(seed)


def get_thread_generator() -> torch.Generator:
    """The calling thread's CPU generator, or torch's default generator if the thread was not seeded."""
    return getattr(_thread_state, "generator", None) or torch.default_generator


def reset_thread_generator() -> None:
    _thread_state.generator = None


def sample_uniform(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.rand(shape, generator=get_thread_generator() if device.type == "cpu" else None, device=device)
