"""Benchmarks of winsum and comparable systems. Run each from the repository root with `python -m`."""

from winsum.launch.process import configure_process

configure_process()  # the same process configuration as the commands
