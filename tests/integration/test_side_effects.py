"""The Python API must not change the caller's process state. Each test starts a new interpreter."""

import sys

import pytest

from tests.support.processes import run_command
from tests.support.training import TINY_SETTINGS

# torch and the standard library are imported before the snapshot, to exclude their import side effects.
SNAPSHOT_SOURCE = """
import atexit, concurrent.futures.thread, csv, ctypes, os, signal, warnings, numpy, torch

os.environ.pop("GOMP_SPINCOUNT", None)  # inherited from tests that call a command in the pytest process

def get_process_state():
    return {
        "environment": dict(os.environ),
        "signal_handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "thread_count": torch.get_num_threads(),
        "cpu_affinity": os.sched_getaffinity(0),
        "rng_state": torch.get_rng_state().tolist(),
        "malloc_uses_mmap": uses_mmap_for_large_allocation(),
    }

def get_hooks():
    return atexit._ncallbacks(), list(warnings.filters)

def uses_mmap_for_large_allocation():
    # By default glibc serves 100 MiB with mmap, above the program break. M_MMAP_THRESHOLD changes that.
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    return libc.malloc(100 << 20) > libc.sbrk(0)

initial_state = get_process_state()
initial_hooks = get_hooks()
"""


def run_python(source):
    return run_command([sys.executable, "-c", source], preload=False, OMP_NUM_THREADS="2")


def test_import_does_not_load_torch():
    assert run_python("import sys, winsum; winsum.InputError; print('torch' in sys.modules)").strip() == "False"


@pytest.mark.skipif(sys.platform != "linux", reason="requires glibc")
def test_loading_and_summarizing_preserve_process_state(model_dir):
    source = f"""{SNAPSHOT_SOURCE}
import winsum
summarizer = winsum.Summarizer.from_pretrained({str(model_dir)!r})
summarizer.summarize(["We bought the tea. It is delicious."] * 9, batch_size=2)
assert (get_process_state(), get_hooks()) == (initial_state, initial_hooks)
from winsum.launch import process
process.configure_process()
print(sorted(name for name, value in get_process_state().items() if value != initial_state[name]))"""
    assert run_python(source).strip() == "['environment', 'malloc_uses_mmap']"


@pytest.mark.skipif(sys.platform != "linux", reason="requires glibc")
@pytest.mark.parametrize("under_launcher", [False, True])
def test_training_preserves_process_state_and_caller_accelerator(tmp_path, under_launcher):
    launcher_setup = (
        "os.environ.update(RANK='0', LOCAL_RANK='0', WORLD_SIZE='1', MASTER_ADDR='127.0.0.1', MASTER_PORT='0')"
    )
    source = f"""import accelerate, os
{launcher_setup if under_launcher else ""}
{SNAPSHOT_SOURCE}
import winsum
winsum.train(output_dir={str(tmp_path)!r}, max_steps=2, **{TINY_SETTINGS})
assert get_process_state() == initial_state
accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
winsum.train(output_dir={str(tmp_path)!r}, max_steps=3, **{TINY_SETTINGS})
print("accelerator:", accelerator.mixed_precision, accelerator.gradient_accumulation_steps)"""
    assert "accelerator: bf16 3" in run_python(source)


def test_summarizer_works_in_forked_workers_after_use_in_parent(model_dir):
    source = f"""
import multiprocessing, signal, datasets, torch, winsum
from winsum.data_tools.corpus.synthetic import generate_reviews
signal.alarm(120)
summarizer = winsum.Summarizer.from_pretrained({str(model_dir)!r}, precision="fp32")
texts = [text for text, _ in generate_reviews(64)]
expected = summarizer.summarize(texts)

def summarize_shard(shard):
    torch.ones(1 << 20).sum()  # OpenMP must not deadlock in the worker either
    return summarizer.summarize(shard)

with multiprocessing.get_context("fork").Pool(2) as pool:
    assert sum(pool.map(summarize_shard, [texts[:32], texts[32:]]), []) == expected
    torch.ones(1 << 20).sum()  # creates an OpenMP thread team in the parent
dataset = datasets.Dataset.from_dict({{"text": texts}})
dataset = dataset.map(lambda batch: {{"summary": summarizer.summarize(batch["text"])}}, batched=True, num_proc=2)
print("equal:", list(dataset["summary"]) == expected)"""
    assert "equal: True" in run_python(source)
