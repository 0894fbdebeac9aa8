"""The `winsum` command."""

import importlib.util
from collections.abc import Sequence

from winsum.console import write_stdout
from winsum.errors import FULL_INSTALL_HINT, InputError, require_dependency
from winsum.launch.arguments import run_entry_point

COMMANDS = {
    "train": "train a summarizer, or resume training",
    "prepare": "tokenize and cache data before a training job",
    "label": "generate training summaries with a teacher model",
    "summarize": "summarize a text, a file or standard input",
    "evaluate": "score a model on (text, summary) pairs",
    "explain": "write an HTML page with a summary's attention and copy probabilities",
    "export": "export a model to ONNX, for inference without torch",
    "serve": "serve a model over HTTP",
}
_COMMANDS_REQUIRING_TORCH = ("train", "label", "evaluate", "explain", "export")


def dispatch_command(argv: Sequence[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        write_stdout("usage: winsum COMMAND [--help] ...\n")
        for command, description in COMMANDS.items():
            write_stdout(f"  {command:<10} {description}")
        return
    command = argv[0]
    if command not in COMMANDS:
        raise InputError(f"unknown command '{command}'; choose from {', '.join(COMMANDS)}")
    if command in _COMMANDS_REQUIRING_TORCH and not importlib.util.find_spec("torch"):
        raise InputError(f"`winsum {command}` needs torch, which is not installed; {FULL_INSTALL_HINT}")
    with require_dependency(f"this use of `winsum {command}`", FULL_INSTALL_HINT):
        importlib.import_module(f"winsum.launch.{command}").main(argv[1:])


def main() -> None:
    run_entry_point(dispatch_command)
