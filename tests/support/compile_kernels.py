"""Compiles the Triton kernels of a training step and a decoder step for one GPU architecture, without a GPU.

usage: python -m tests.support.compile_kernels CAPABILITY PRECISION:SETTINGS_JSON...
Writes one JSON line for each kernel, with its shared memory and the stack frame that register spills need.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests.support.factories import create_random_rows
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.ops import triton_common
from winsum.modeling.ops.dispatch import enable_triton
from winsum.modeling.ops.loss import compute_token_probabilities
from winsum.modeling.runtime.precision import DTYPES
from winsum.modeling.settings import ModelSettings
from winsum.modeling.startup.backend_check import OPERATOR_NAMES

SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # per thread block, by compute capability


def compile_kernel(kernel, target, arguments, keyword_arguments):
    """Specializes the kernel on its arguments as a launch does."""
    backend = triton.compiler.make_backend(target)
    bind_arguments = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound_arguments, specialization, options = bind_arguments(*arguments, **keyword_arguments)
    options, signature, constants, attributes = kernel._pack_args(
        backend, keyword_arguments, bound_arguments, specialization, options
    )
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target, options.__dict__)


def read_resource_usage(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "stack_bytes": stack_bytes, "shared_bytes": binary.metadata.shared}


def run_model(precision, settings):
    """On the meta device, where no kernel's output is needed."""
    with torch.device("meta"):
        model = Seq2SeqModel(ModelSettings(**settings), 4160, DTYPES[precision])
    batch = Batch.from_rows(create_random_rows([2, 1]), create_random_rows([2, 1]), static_shapes=True).to(model.device)
    TrainingLoss(0.1)(model, batch)[0].backward()
    output = model.teacher_force(batch)
    compute_token_probabilities(output.logits.vocab, output.logits.gate, output.logits.pointer, output.source_token_ids)


def main():
    capability = int(sys.argv[1])
    target = GPUTarget("cuda", capability, 32)
    compiled_hashes = set()

    def compile_instead_of_launching(kernel, *arguments, grid, warmup, **keyword_arguments):
        binary = compile_kernel(kernel, target, arguments, keyword_arguments)
        if binary.hash not in compiled_hashes:
            compiled_hashes.add(binary.hash)
            print(json.dumps({"kernel": kernel.__name__, "model": specification} | read_resource_usage(binary)))

    with (
        mock.patch.object(JITFunction, "run", compile_instead_of_launching),
        mock.patch.object(triton_common, "find_unsupported_tensor_reason", lambda tensor: None),
        mock.patch.object(triton_common, "get_shared_memory_bytes", lambda device: SHARED_MEMORY_BYTES[capability]),
        enable_triton(OPERATOR_NAMES),
    ):
        for specification in sys.argv[2:]:
            precision, _, settings = specification.partition(":")
            run_model(precision, json.loads(settings))


if __name__ == "__main__":
    main()
