"""Fake CUDA graph recorders for a CPU. As a script, runs `winsum train` with the recorder that $RECORDER names."""

import os

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from winsum.modeling.ops import linear
from winsum.modeling.runtime import cuda_graphs


class ReplayInterpreter(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        """A replay has no autograd, but oneDNN's LSTM saves its workspace only in grad mode."""
        with torch.set_grad_enabled(target is torch.ops.aten.mkldnn_rnn_layer.default):
            return target(*args, **kwargs)


class TracingRecorder:
    """Like a CUDA graph, replays the recorded operators on the same memory, without the surrounding Python."""

    def __init__(self):
        self.capture_count = 0

    def __call__(self, function, static_inputs):
        self.capture_count += 1
        function(static_inputs)
        traced_function = make_fx(lambda: function(static_inputs))()
        outputs = {}

        @torch.no_grad()
        def replay():
            for name, tensor in ReplayInterpreter(traced_function).run().items():
                outputs.setdefault(name, tensor.detach().clone()).copy_(tensor.detach())
            return outputs

        return replay


class StaleRecorder:
    """Every replay returns the outputs of the capture."""

    def __init__(self, device):
        pass

    def __call__(self, function, static_inputs):
        outputs = function(static_inputs)
        return lambda: outputs


class CrashingRecorder:
    def __init__(self, device):
        os.abort()


def disable_onednn(set_attribute=setattr):
    """A trace cannot hold packed oneDNN weights."""
    set_attribute(linear, "_can_use_onednn", lambda weight: False)


def create_tracing_recorder(device):
    disable_onednn()
    return TracingRecorder()


def create_recorder_failing_on_rank_1(device):
    if os.environ.get("RANK") == "1":
        raise RuntimeError("capture failed")
    return create_tracing_recorder(device)


if __name__ == "__main__":
    from tests.support import graph_recorders  # by its importable name, so that the recorder can be pickled
    from winsum.launch import arguments, train

    cuda_graphs.RECORDERS["cpu"] = getattr(graph_recorders, os.environ["RECORDER"])
    arguments.run_entry_point(train.main)
