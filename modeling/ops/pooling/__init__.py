"""Max pooling of the encoder states over source positions."""

from torch import Tensor

from winsum.modeling.ops.dispatch import Operator

MAX_POOL = Operator(__name__, "max_pool_states")


def max_pool_states(states: Tensor, lengths: Tensor) -> Tensor:
    """[S, B, D] with values in [-1, 1] -> [B, D], the maximum over the first `lengths` [B] positions."""
    return MAX_POOL(states, lengths)
