"""The W&B workspace that compares attentions."""

from typing import Any

from lightning_modules.callbacks.attention_statistics import ENTROPY, MAX_LOGIT
from lightning_modules.callbacks.samples import TABLE


def build_workspace(entity: str | None, project: str, layers: int) -> Any:
    """A `wandb_workspaces` workspace, not yet saved, with a panel for each of the first `layers` layers."""
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as panels

    def line(title: str, metric: str) -> Any:
        return panels.LinePlot(title=title, x="tokens", y=[metric])

    def against(title: str, size: str) -> Any:
        return panels.ScatterPlot(
            title=title, x=panels.Config(size), y=panels.SummaryMetric("val_bpb"), log_x=True
        )

    def tables(*names: str) -> list[Any]:
        return [panels.WeavePanelSummaryTable(table_name=name) for name in names]

    def images(*names: str) -> list[Any]:
        return [panels.MediaBrowser(media_keys=[name]) for name in names]

    sections = {
        "Answers of comparisons": [*tables("report/finding", "report/answer"), *images("report/differences")],
        "Loss by attention": [
            line("Validation loss", "val_loss"),
            line("Bits per byte", "val_bpb"),
            line("Training loss", "train_loss"),
        ],
        "Quality against size": [
            against("Bits per byte against the cache's bytes in fp32", "cache_bytes"),
            against("Bits per byte against non-embedding parameters", "params_non_embedding"),
        ],
        "Throughput and optimisation": [
            line("Tokens per second", "tokens_per_second"),
            line("Gradient norm", "grad_norm"),
            line("Learning rate", "lr"),
        ],
        "Attention entropy": [line(f"Layer {n}", f"{ENTROPY}/layer_{n}") for n in range(layers)],
        "Largest attention logit": [line(f"Layer {n}", f"{MAX_LOGIT}/layer_{n}") for n in range(layers)],
        "Samples": tables(TABLE),
        "Evaluations": [
            *tables("evaluate/scores"),
            *images("evaluate/position", "evaluate/quality_against_bytes"),
        ],
        "Speed and memory": [*tables("bench/training", "bench/decoding"), *images("bench/bench")],
    }
    return workspaces.Workspace(
        entity=entity or "ENTITY",
        project=project,
        name="attnlab",
        sections=[
            workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="tokens", max_runs=50),
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Config("attention")]),
    )


def definition(workspace: Any) -> dict[str, Any]:
    """What saving the workspace would send to W&B."""
    return dict(workspace._to_model().spec.model_dump(mode="json", by_alias=True, exclude_none=True))
