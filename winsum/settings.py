"""Declaration and validation of settings groups (dataclasses whose fields are flags). Imports no torch."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from winsum.errors import InputError

PositiveInt = Annotated[int, Meta(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=10**12)]
LayerWidth = Annotated[int, Meta(ge=1, le=4096)]
SequenceLength = Annotated[int, Meta(ge=1, le=16384)]
LayerCount = Annotated[int, Meta(ge=1, le=8)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def define_setting(default: Any, help_text: str) -> Any:
    """Returns a dataclass field that is also a command-line flag and a config file key."""
    return dataclasses.field(default=default, metadata={"help": help_text})


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_setting_names(*groups: type) -> list[str]:
    return [field.name for group in groups for field in dataclasses.fields(group)]


def reject_unknown_settings(values: Mapping[str, Any], *groups: type) -> None:
    """Raises `InputError` for the first key of `values` that is not a field of any of `groups`."""
    valid_names = get_setting_names(*groups)
    for name in values:
        if name not in valid_names:
            import difflib

            matches = difflib.get_close_matches(name, valid_names, n=1)
            raise InputError(f"unknown setting '{name}'" + (f"; did you mean '{matches[0]}'?" if matches else ""))


def build_settings[Group](group: type[Group], values: Mapping[str, Any]) -> Group:
    """Instantiates `group` from its keys in `values`, validating types and ranges. Other keys are ignored."""
    group_values = {name: values[name] for name in get_setting_names(group) if name in values}
    try:
        return msgspec.convert(msgspec.to_builtins(group_values, enc_hook=_convert_to_builtin), group, strict=False)
    except msgspec.ValidationError as error:
        if match := re.fullmatch(r"(.*) - at `\$\.(\w+)`", str(error)):
            reason, name = match.groups()
            raise InputError(
                f"{format_flag(name)} cannot be {group_values[name]!r}: {reason.replace('`', '')}"
            ) from None
        raise InputError(str(error)) from None


def _convert_to_builtin(value: Any) -> Any:
    """Converts the NumPy scalars and paths that callers of the Python API may pass."""
    return value.item() if hasattr(value, "item") else str(value)
