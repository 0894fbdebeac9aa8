"""Save winsum's dashboard as a view of a W&B project. Requires the wandb-workspaces package and `wandb login`."""

import argparse
import os
import sys
from typing import Any

from winsum.trainer.stage_id import StageId

CHARTS = {
    "Quality": {
        "Loss (comparable only within a stage)": ["train/loss", "validation/loss"],
        "ROUGE": ["validation/rouge1", "validation/rouge2", "validation/rougeL"],
        "Token accuracy": ["validation/accuracy"],
        "Distinct summaries": ["validation/distinct"],
        "Words per summary": ["validation/words", "references/words"],
        **{
            f"Fraction with {label}": [f"validation/{metric}", f"references/{metric}"]
            for metric, label in (
                ("repeats", "a repeated word"),
                ("commonest_opening", "the most frequent opening"),
                ("invented_words", "an unknown word"),
                ("invented_numbers", "a number not in the text"),
            )
        },
        "Attention window center (spread 0: constant)": ["validation/window_mean", "validation/window_spread"],
    },
    "Optimizer": {
        "Learning rate": ["train/learning_rate"],
        "Gradient norm": ["train/gradient_norm"],
        "Loss scale": ["train/loss_scale"],
        "Skipped steps": ["train/skipped_steps"],
        f"Stage ({', '.join(f'{stage:d} {stage.name.lower()}' for stage in StageId)})": ["train/stage"],
        "Epoch": ["train/epoch"],
    },
    "Speed": {
        "Examples per second": ["train/examples_per_second"],
        "Tokens per second": ["train/tokens_per_second"],
        "Padding fraction": ["train/padding_share"],
        "Memory (MB)": ["train/memory_mb"],
    },
}


def build_workspace(entity: str, project: str) -> Any:
    """Returns the workspace definition without network access; its `save` method uploads it."""
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces import workspaces

    sections: dict[str, list[Any]] = {
        section: [panels.LinePlot(title=title, x="step", y=list(keys)) for title, keys in charts.items()]
        for section, charts in CHARTS.items()
    }
    sections["Samples"] = [
        panels.WeavePanelSummaryTable(table_name="samples"),
        panels.WeavePanelSummaryTable(table_name="openings"),
        panels.MediaBrowser(title="Attention", media_keys=["attention"], num_columns=1),
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="winsum",
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        sections=[
            workspaces.Section(name=name, panels=section_panels, is_open=True)
            for name, section_panels in sections.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity", help="the team or user that owns the project")
    parser.add_argument("project")
    arguments = parser.parse_args()
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        workspace = build_workspace(arguments.entity, arguments.project)
    except ModuleNotFoundError:
        sys.exit("winsum: error: the dashboard requires a package: pip install wandb-workspaces")
    workspace.save()  # prints the view's URL


if __name__ == "__main__":
    main()
