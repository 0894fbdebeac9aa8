"""`make test` must give the same results on a machine with GPUs."""

import sys

import pytest
import torch

from tests.support.processes import run_command


@pytest.mark.parametrize("preload", [False, True])
def test_gpus_are_hidden_from_unmarked_tests_and_subprocesses(preload):
    assert not torch.cuda.is_available()
    source = "import os; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    assert run_command([sys.executable, "-c", source], preload=preload) == "''\n"
