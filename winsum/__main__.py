"""`python -m winsum` is the `winsum` command."""

from winsum.launch.cli import main

main()
