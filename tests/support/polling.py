"""Waiting for a state change in another process."""

import time


def wait_until(condition, get_diagnostics=str, timeout=60, interval=0.005):
    """Returns the first truthy result of `condition()`. After `timeout` seconds, fails with `get_diagnostics()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s:\n{get_diagnostics()}"
        time.sleep(interval)
    return result
