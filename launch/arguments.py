"""Command-line flags and YAML config files, generated from the settings dataclasses."""

import argparse
import dataclasses
import itertools
import logging
import sys
import traceback
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from winsum.errors import InputError
from winsum.launch import process
from winsum.settings import format_flag, reject_unknown_settings

logger = logging.getLogger(__name__)

PRESET_DIRECTORY = Path(__file__).parent / "presets"
_BOOLEAN_TYPES = (bool, bool | None)
_EXIT_INPUT_ERROR = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parse_arguments(
    command: str, description: str | None, groups: Sequence[type], argv: Sequence[str], positional: str | None = None
) -> dict[str, Any]:
    """Returns the explicitly set values, with flags overriding the config file. `build_settings` validates them.

    The setting named by `positional` is also accepted as a positional argument.
    """
    parser = _ArgumentParser(
        f"winsum {command}", description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    config_help = "YAML file of settings, which flags override"
    if command in ("train", "prepare"):
        config_help += f". Or a preset: {_format_preset_names()}"
    parser.add_argument("--config", metavar="FILE", help=config_help)
    boolean_flags = []
    for group in groups:
        section = parser.add_argument_group(group.__doc__)
        type_hints = typing.get_type_hints(group)
        # Inherited fields are keyword-only, and are listed last.
        for field in sorted(dataclasses.fields(group), key=lambda field: field.kw_only is True):
            _add_flag(section, field, type_hints[field.name])
        boolean_flags += [format_flag(name) for name, type_hint in type_hints.items() if type_hint in _BOOLEAN_TYPES]
    arguments = [_normalize_flag(argument) for argument in argv]
    if positional:
        parser.add_argument("positional", nargs="?", metavar=positional.upper(), default=None)
        for index, (argument, next_argument) in enumerate(itertools.pairwise(arguments.copy())):
            if argument in boolean_flags and next_argument.lower() not in ("true", "false", "1", "0"):
                arguments[index] += "=true"  # otherwise the flag consumes the positional argument
    values = vars(parser.parse_args(arguments))
    if positional and (positional_value := values.pop("positional")) is not None:
        values[positional] = positional_value
    return merge_config(values, groups)


def _add_flag(section: Any, field: dataclasses.Field, type_hint: Any) -> None:
    flag = format_flag(field.name)
    help_text = field.metadata["help"].replace("%", "%%")
    if field.default is not None:
        help_text += f" (default: {str(field.default).lower() if type_hint is bool else field.default})"
    if type_hint in _BOOLEAN_TYPES:
        section.add_argument(flag, nargs="?", const=True, metavar="true|false", help=help_text)
    elif {str, list[str]} <= set(typing.get_args(type_hint)):
        section.add_argument(flag, action="append", metavar="X", help=help_text)
    elif list[str] in typing.get_args(type_hint):
        section.add_argument(flag, nargs="+", action="extend", metavar="X", help=help_text)
    elif typing.get_origin(type_hint) is typing.Literal:
        section.add_argument(flag, choices=typing.get_args(type_hint), help=help_text)
    else:
        section.add_argument(flag, metavar="X", help=help_text)


def _normalize_flag(argument: str) -> str:
    """Replaces underscores in a flag name with dashes, because W&B sweeps pass --hidden_size=64."""
    name, separator, value = argument.partition("=")
    return name.replace("_", "-") + separator + value if name.startswith("--") and " " not in name else argument


def merge_config(values: dict[str, Any], groups: Sequence[type]) -> dict[str, Any]:
    """Returns the settings of the file or preset in `values["config"]`, overridden by the other `values`."""
    overrides = dict(values)
    config_name = overrides.pop("config", None)
    merged_values = (_read_config(str(config_name)) if config_name else {}) | overrides
    reject_unknown_settings(merged_values, *groups)
    return merged_values


def _format_preset_names() -> str:
    return ", ".join(sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml")))


def _read_config(name: str) -> dict[str, Any]:
    import yaml

    path = Path(name) if Path(name).is_file() else PRESET_DIRECTORY / f"{name}.yaml"
    if not path.is_file():
        raise InputError(f"--config {name} is neither a file nor a preset ({_format_preset_names()})")
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"--config {path} must be a mapping of 'setting: value' lines, not {type(content).__name__}")
    return {str(key).replace("-", "_"): value for key, value in content.items()}


def run_entry_point(main: Callable[[Sequence[str]], None]) -> None:
    """Calls `main` with the command line. Reports `InputError` and `OSError` in one line, without a traceback."""
    process.ensure_utf8()
    process.configure_process()
    shut_down_distributed = process.register_distributed_shutdown()
    exit_status: str | int | None = 0
    try:
        with process.unwind_on_termination():
            main(sys.argv[1:])
    except (InputError, OSError) as error:
        logger.error("%s", error)
        exit_status = _EXIT_INPUT_ERROR
    except KeyboardInterrupt:
        exit_status = _EXIT_INTERRUPTED
    except SystemExit as system_exit:
        exit_status = system_exit.code
    except Exception:
        traceback.print_exc()
        exit_status = 1
    shut_down_distributed(exit_status if isinstance(exit_status, int) else int(exit_status is not None))
    if exit_status:
        sys.exit(exit_status)
