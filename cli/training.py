"""`fit`, `convert` and `validate`."""

import math
import textwrap
from statistics import fmean

from cli.parsing import CommandParser
from cli.printing import print_files, print_table, print_values
from cli.questions import print_notes
from decoder.kernels import tasks_of
from lightning_modules.experiment import Experiment, Outcome, evaluate, fit

HEADLINES = (
    "attention",
    "state",
    "kernel",
    "params_total",
    "teacher_cache_values_per_token",
    "cache_values_per_token",
    "state_values",
    "steps",
    "tokens",
    "tokens_per_second",
    "mfu",
    "teacher_loss",
    "start_loss",
    "matched_loss",
    "val_loss",
    "val_ppl",
    "val_bpb",
    "val_em",
    "val_f1",
    "val_accuracy",
    "val_accuracy_beyond",
)
QA_HEADLINES = ("/em", "/accuracy", "/answer_ppl", "/trained_on")
MATCHING = ("match_steps", "match_lr", "calibration_tokens")
FILES = (
    "summary.json",
    "config.yaml",
    "metrics.csv",
    "loss.png",
    "layer_errors.png",
    "checkpoints/last.ckpt",
    "wandb",
)


def fit_command(arguments: list[str]) -> None:
    _report(fit(Experiment(arguments)))


def convert_command(arguments: list[str]) -> None:
    parser = CommandParser(
        "convert",
        "Put another attention into a pretrained model, and heal it. Further flags are `fit`'s: name the "
        "attention with --model.attention and the text with --data.source. --trainer.max_steps counts the "
        "steps of distillation, and 0 skips it.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A run folder, a checkpoint, or a Hugging Face id or folder.")
    add("--match_steps", type=int, help="Steps in which each layer learns the output of MODEL's layer.")
    add("--match_lr", type=float, help="Their peak rate, as a share of each parameter's size.")
    add("--calibration_tokens", type=int, help="The training tokens that the start and the matching use.")
    options, flags = parser.parse_with_settings(arguments)
    own = {"source": options.model} | {key: options[key] for key in MATCHING if options[key] is not None}
    plugins = [f"--plugin={plugin}" for plugin in options.plugin]
    experiment = Experiment([*plugins, *flags], overrides={"model": own})
    _report(outcome := fit(experiment))
    if outcome.summary is not None and "selection" in tasks_of(experiment.model.architecture):
        _report_selection(outcome, options.model, experiment.model.context)


def _report_selection(outcome: Outcome, source: str, context: int) -> None:
    from studies import selection  # It imports pandas and matplotlib, which `fit` does without.

    summary = selection.beside_dense(outcome.folder.path, source, context)
    values = {(row["model"], row["metric"]): row["value"] for row in summary["scores"]}
    rows = []
    for name in dict.fromkeys(name for name, _ in values):
        shares = [one["share"] for one in summary["attention_held"] if one["model"] == name]
        loss = values.get((name, "loss_within"))
        needle = values.get((name, "accuracy")), values.get((name, "log_probability"))
        rows.append((name, loss and math.exp(loss), *needle, fmean(shares) if shares else None))
    print(f"\nAt {summary['context']:,} tokens, beside the first tokens and a window of the same budget:")
    print_table(("", "perplexity", "needles found", "their log-probability", "attention held"), rows)
    print_files(outcome.folder.path / selection.FOLDER, ("summary.json", f"{selection.FIGURE}.png"))


def validate_command(arguments: list[str]) -> None:
    _report(evaluate(Experiment(arguments, "validate")))


def _report(outcome: Outcome) -> None:
    if outcome.summary is None:
        return
    if outcome.already_finished:
        print(f"{outcome.folder.path} is finished, and was left as it is.")
    print()
    print_values(outcome.summary, [*HEADLINES, *(k for k in outcome.summary if k.endswith(QA_HEADLINES))])
    print_notes(outcome.summary)
    print()
    for sample in outcome.summary.get("samples", [])[:1]:
        text = "".join(
            c if c.isprintable() or c in "\n\t" else " " for c in sample["prompt"] + sample["text"]
        )
        print(f"A sample:\n{textwrap.indent(text, '  | ', lambda _: True)}\n")
    print_files(outcome.folder.path, FILES)
