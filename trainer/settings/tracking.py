"""Weights & Biases settings. Does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from winsum.settings import define_setting


@dataclass(frozen=True)
class TrackingSettings:
    """Weights & Biases"""

    wandb_project: str | None = define_setting(None, "W&B project; setting it uploads metrics and sample texts to W&B")
    wandb_entity: str | None = define_setting(None, "team or user that owns the project")
    wandb_name: str | None = define_setting(None, "run name; defaults to the name of the output directory")
    wandb_mode: Literal["auto", "online", "offline", "disabled"] = define_setting(
        "auto", "auto is offline unless a project, a sweep or W&B's own settings select another mode"
    )

    @property
    def allows_text_upload(self) -> bool:
        """W&B's environment variables can be inherited from another project, so they never allow uploading texts."""
        return self.wandb_mode == "online" or bool(self.wandb_project)


def resolve_wandb_mode(settings: TrackingSettings, environment: Mapping[str, str], stored_mode: str = "") -> str:
    """Returns "online", "offline" or "disabled".

    `stored_mode` is the mode in W&B's settings files, which `wandb offline` and `wandb disabled` write. Neither a
    stored "online" nor an API key selects "online".
    """
    if settings.wandb_mode != "auto":
        return settings.wandb_mode
    if environment.get("WANDB_DISABLED", "").lower() in ("true", "1"):
        return "disabled"
    if mode := environment.get("WANDB_MODE", "").lower():
        return mode if mode in ("online", "disabled") else "offline"
    if stored_mode not in ("", "online"):
        return "disabled" if stored_mode == "disabled" else "offline"
    online_requested = settings.wandb_project or environment.get("WANDB_PROJECT") or environment.get("WANDB_SWEEP_ID")
    return "online" if online_requested else "offline"
