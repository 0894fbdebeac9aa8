"""Every Triton kernel compiles for each supported architecture. The interpreter accepts more than the compiler."""

import json
import re
import sys

import pytest

from tests.support.compile_kernels import SHARED_MEMORY_BYTES
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_command

MODELS = [
    "bf16:{}",
    'fp16:{"hidden_size": 512, "embedding_size": 256, "coverage": 0.5}',
    'fp32:{"hidden_size": 100, "window": "predicted"}',
]


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_kernels_fit_shared_memory_without_register_spills(capability):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), *MODELS]
    output = run_command(command, preload=False, TRITON_INTERPRET="0")
    kernels = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    source = "".join(path.read_text() for path in (REPOSITORY_ROOT / "modeling/ops").rglob("*.py"))
    expected_names = set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))
    if capability == 89:  # the persistent BiLSTM's weight exceeds its shared memory at these sizes
        expected_names -= {"bilstm_forward_kernel", "bilstm_backward_kernel"}
    assert {kernel["kernel"] for kernel in kernels} == expected_names
    assert [kernel for kernel in kernels if kernel["stack_bytes"]] == []
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY_BYTES[capability]
