"""Builds the wandb workspace for our runs. That needs no server; only `save` does."""

from __future__ import annotations

from typing import Any

CHARTS = {
    "Learning": {
        "Loss": ["train/loss", "eval/val_loss"],
        "Gradient norm": ["train/grad_norm"],
        "Learning rate": ["train/lr"],
        "Skipped steps": ["train/skipped"],
    },
    "Speed and memory": {
        "Tokens per second": ["perf/tok_per_s"],
        "Model FLOPs utilisation": ["perf/mfu"],
        "Peak memory in bytes": ["perf/peak_mem_bytes"],
        "Share of time waiting for data": ["perf/data_wait"],
    },
    "Experts": {
        "Load of each expert": ["train/expert_histogram"],
        "Experts in use in the worst block": ["train/experts_used"],
        "Auxiliary loss": ["train/aux_loss"],
    },
}
TABLES = {"Samples": ["samples"], "Benchmarks": ["bench/cases", "bench/comparisons"]}


def workspace(entity: str, project: str) -> Any:
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as panels

    sections = {
        name: [panels.LinePlot(title=title, x="tokens", y=keys) for title, keys in charts.items()]
        for name, charts in CHARTS.items()
    } | {
        name: [panels.WeavePanelSummaryTable(table_name=key) for key in keys]
        for name, keys in TABLES.items()
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="fsdp-trainer",
        sections=[
            workspaces.Section(name=name, panels=content, is_open=True)
            for name, content in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="tokens"),
    )
