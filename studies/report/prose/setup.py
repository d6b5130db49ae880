"""The experiment in words, from the runs' own settings and summaries, as a paper's setup section has it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lightning_modules import OptimizerSettings
from lightning_modules.checkpoints.plugin_copy import FOLDER as PLUGIN_FOLDER
from lightning_modules.records.record import INIT
from lightning_modules.settings.plain import as_list, flatten
from studies.report.outcome import ACCURACY, BITS
from studies.report.prose.wording import listed
from studies.report.results import SweepResults
from studies.sweep.plan import spelled
from studies.sweep.sizing import MEASURES
from studies.verdicts import SIDE_SHARE

MAX_LISTING = 20_000
TOKENIZER_OWNERS = ("model.pretrained", "model.source", "model.teacher", "data.tokenizer")
FEED_FORWARDS = {"swiglu": "SwiGLU", "geglu": "GeGLU", "gelu": "GELU", "gelu_tanh": "GELU"}


class _Facts:
    """Each fact over all runs: its one value, its range, or its alternatives."""

    def __init__(self, results: SweepResults) -> None:
        self.rows = [
            flatten(one.point.settings)
            | _derived(one.point.settings)
            | {"init": one.records[seed].settings.get(INIT)}
            | flatten(run, "run.")
            | flatten(one.point.sizes, "size.")
            for one in results.points
            for seed, run in one.summaries.items()
        ]

    def __call__(self, key: str) -> str:
        return self.of(lambda row: row.get(key))

    def of(self, read: Callable[[dict[str, Any]], Any]) -> str:
        return _span(value for row in self.rows if (value := read(row)) is not None)


def _derived(settings: dict[str, Any]) -> dict[str, Any]:
    own = settings["model"].get("optimizer")
    return {"model.optimizer.lr": OptimizerSettings(**own).adamw_lr} if own else {}


def _span(values: Iterable[Any]) -> str:
    found = list(values)
    if found and all(type(value) in (int, float) for value in found):
        return " to ".join(
            dict.fromkeys(f"{n:,.0f}" if n == round(n) else f"{n:.4g}" for n in (min(found), max(found)))
        )
    return " or ".join(dict.fromkeys(map(spelled, found)))


def setup(results: SweepResults) -> list[str]:
    """A paragraph each on the data, the models, the training and the machines."""
    fact = _Facts(results)
    if not fact("data.batch_size"):
        return []
    paragraphs = _data(fact), _models(results, fact), _training(results, fact), _machines(results, fact)
    return [*paragraphs, *_lineages(results)]


def _lineages(results: SweepResults) -> Iterable[str]:
    def spelled_out(fork: dict[str, Any]) -> str:
        path = Path(fork["parent"])
        name = path.parents[1].name if path.parent.name == "checkpoints" else path.name
        return f"{name} at step {fork['step']:,} ({fork['tokens']:,} tokens)"

    for one in results.points:
        lines = (
            ", which branched from ".join(map(spelled_out, run["lineage"][::-1]))
            for run in one.summaries.values()
            if "lineage" in run
        )
        if found := listed(list(dict.fromkeys(lines))):
            yield f"{one.point.label} branched from {found}. Its curves and its tokens include those before."


def _data(fact: _Facts) -> str:
    if fact("run.data.task") == "mqar":
        pairs = fact.of(
            lambda row: listed(list(map(str, n))) if isinstance(n := row["data.pairs"], list) else n
        )
        mixed = fact.of(_curriculum)
        return (
            f"The task is multi-query associative recall (Arora et al., 2023), with {pairs} "
            f"key-value pairs from a vocabulary of {fact('data.vocab_size')}. Every training sequence is "
            f"new, and accuracy is measured on {fact('data.validation_size')} others.{mixed}"
        )
    if task := fact("run.data.task"):
        return f"The task is {task}, in new sequences of {fact('run.data.context')} tokens at each step."
    if not fact("run.data.train_tokens"):
        source = fact("run.data.source") or fact("data.source")
        return f"The data is {fact('data.class_path')}{source and f', from {source}'}."
    source = fact.of(lambda row: _named(row, "source") or "the source of Python's standard library")
    validation = fact.of(lambda row: _named(row, "validation") or _split(row) or "text held out from it")
    tokenizer = fact.of(
        lambda row: (
            f"that of {name}"
            if (name := next(filter(None, map(row.get, TOKENIZER_OWNERS)), None))
            else "a byte-level BPE that was trained on the corpus"
        )
    )
    mixture = fact.of(_mixture)
    return (
        f"The corpus is {source} ({fact('run.data.train_tokens')} tokens){mixture and f', {mixture}'}. "
        f"Validation is on {fact('run.val_tokens')} tokens of {validation}. The tokenizer is {tokenizer}, "
        f"and the vocabulary has {fact('size.vocab_size')} entries."
    )


def _curriculum(row: dict[str, Any]) -> str | None:
    steps = row.get("data.curriculum_steps")
    rising = f", beginning with the fewest and letting in the next every {steps} steps" if steps else ""
    said = f" One model takes turns among those numbers{rising}. Its accuracy is the mean over them."
    return said if isinstance(row["run.data.pairs"], list) else None


def _mixture(row: dict[str, Any]) -> str | None:
    if len(weights := row.get("data.weights") or ()) < 2:
        return None
    shares = [weight / sum(weights) for weight in weights]
    passes = [row["run.tokens"] * one / row[f"run.data.train_tokens/{n}"] for n, one in enumerate(shares)]
    return (
        f"drawn in shares of {listed([f'{share:.1%}' for share in shares])}, and so read "
        f"{listed([f'{count:.2f}' for count in passes])} times"
    )


def _named(row: dict[str, Any], side: str) -> str:
    """A local file goes by its name alone, since a report is passed on."""
    names = [
        Path(name).name if Path(name).is_absolute() else name for name in as_list(row.get(f"data.{side}"))
    ]
    subset = row.get("data.subset") if side == "source" else None
    return listed(names) + (f", subset {subset}" if subset else "")


def _split(row: dict[str, Any]) -> str:
    return f"its split {split}" if (split := row.get("data.validation_split")) else ""


def _models(results: SweepResults, fact: _Facts) -> str:
    match, start = (
        results.plan.match,
        fact("model.pretrained") and f" that start from {fact('model.pretrained')}",
    )
    if source := fact("model.source"):
        start = (
            f" converted from {source} ({fact('model.match_steps')} matching steps a layer, on "
            f"{fact('model.calibration_tokens')} tokens)"
        )
    ffn = fact.of(lambda row: FEED_FORWARDS.get(row.get("model.shape.ffn", "")))
    block = fact.of(lambda row: row.get("model.shape.block", "pre_norm").replace("_", "-"))
    matched = (
        f"Each point agrees with its baseline within 1% in {MEASURES[match.params]}, by its {match.vary}."
        if match
        else "Sizes were not matched to the baseline's."
    )
    return (
        f"The models are {block} decoders{start}, with "
        f"{fact('size.layers')} layers of width {fact('size.width')}, {fact('size.heads')} heads of size "
        f"{fact('size.head_dim')}, and a {ffn} feed-forward of width "
        f"{fact('size.ffn_width')}. They have {fact('size.params_non_embedding')} non-embedding parameters, "
        f"and {fact('size.params_lookup')} in embedding tables. {matched}"
    )


def _training(results: SweepResults, fact: _Facts) -> str:
    def passes(row: dict[str, Any]) -> float | None:
        size = row.get("run.data.train_tokens")
        return round(row["run.tokens"] / size, 2) if size and not _mixture(row) else None

    seeds = sorted({seed for one in results.points for seed in one.summaries})
    epochs, clip = fact.of(passes), fact("trainer.gradient_clip_val")
    clipped = f" Gradients are clipped to a norm of {clip}." if clip not in ("", "0") else ""
    text = (
        f"A run takes {fact('run.steps')} steps of {fact('data.batch_size')} sequences of "
        f"{fact.of(lambda row: row.get('data.context') or row.get('run.data.context'))} tokens, and so "
        f"learns from {fact('run.tokens')} targets{epochs and f' ({epochs} times the corpus)'}. The "
        f"optimizer is {fact.of(_optimizer)}. The schedule is "
        f"{fact.of(_schedule)}.{clipped} "
        f"The {'seed is' if len(seeds) == 1 else 'seeds are'} {listed(list(map(str, seeds)))}. A seed sets "
        f"the order of the batches and the first weights, which follow the rule {fact('init')}."
    )
    if teacher := fact("model.teacher"):
        text += f" The training loss is the KL divergence from the predictions of {teacher}."
    if "attention" in fact("model.trainable"):
        text += f" The trained weights are: {fact('model.trainable')}."
    if not (tuning := results.plan.tuning):
        return f"{text} The rates were not tuned for each point, so they may suit some better than others."
    factors = [one.point.lr_factor for one in results.points if one.point.lr_factor]
    more = f", and of up to {tuning.extend} more while the best lay at an edge" if tuning.extend else ""
    more += ", refined by a parabola through its neighbours" * bool(
        tuning.interpolate and results.quantity != ACCURACY
    )
    return (
        f"{text} Each point's peak rates are multiplied by a factor of its own ({_span(factors)}): the best "
        f"of {', '.join(f'{factor:g}' for factor in tuning.factors)}{more}. It was chosen by whole runs with "
        f"seed {tuning.seed}, which were validated on "
        f"{'other sequences' if results.quantity == ACCURACY else 'text set aside from their training text'}."
    )


def _optimizer(row: dict[str, Any]) -> str:
    if name := row.get("optimizer.class_path"):
        return f"{name} at a rate of {row.get('optimizer.init_args.lr')}"
    own = {key.removeprefix("model.optimizer."): value for key, value in row.items()}
    if "betas" not in own:
        return f"that of {row.get('model.class_path')}"
    adamw = f"AdamW (peak rate {own['lr']:g}, betas {own['betas'][0]:g} and {own['betas'][1]:g})"
    muon = f"Muon (peak rate {own['muon_lr']:g}, momentum {own['momentum']:g}) for the blocks' matrices"
    chosen = f"{muon} and {adamw} for the rest" if own["name"] == "muon" else adamw
    return f"{chosen}, with a weight decay of {own['weight_decay']:g} on the blocks' matrices"


def _schedule(row: dict[str, Any]) -> str:
    if (name := row.get("lr_scheduler.class_path")) or row.get("optimizer.class_path"):
        return name or "constant"
    own = {key.removeprefix("model.schedule."): value for key, value in row.items()}
    if "floor" not in own:
        return f"that of {row.get('model.class_path')}"
    decay = (
        "a cosine decay"
        if own["name"] == "cosine"
        else f"a linear decay over the last {own['decay_share']:.0%} of the steps"
    )
    return f"a linear warm-up of {own['warmup_steps']:,} steps, and {decay} to {own['floor']:.0%} of the peak"


def _machines(results: SweepResults, fact: _Facts) -> str:
    machine = fact.of(
        lambda row: f"{row.get('run.world_size', 1)} x {row.get('run.hardware', row['run.device'])}"
    )
    precision = fact("run.precision").replace("32-true", "fp32")
    versions = [
        f"{name} {found}"
        for name in ("attnlab", "torch", "lightning", "python")
        if (found := fact(f"run.versions.{name}"))
    ]
    text = f"Runs were on {machine}, in {precision} with the kernel {fact('run.kernel')}, "
    text += f"under {listed(versions)}."
    plugins = {
        one.point.attention: _span(digests)
        for one in results.points
        if (digests := one.values("plugin_digest"))
    }
    return text + "".join(f" The code of {name} has the digest {digest}." for name, digest in plugins.items())


def method(results: SweepResults) -> str:
    """How the differences and verdicts come about."""
    tests = [gap.comparison.leads for gap in results.tests.values() if gap.p_value is not None]
    why = ", since the points were validated on different tokens" if results.quantity == BITS else ""
    rivals = " or another rival" * (len(results.tests) > len(results.comparisons))
    text = (
        f"Differences are in {results.quantity.label}{why}: a point minus {results.baseline}{rivals} on the "
        "same seed. Student's test takes the variance that is pooled over the points, or the pair's own if "
        "that is larger. Intervals, p-values and verdicts are corrected by Holm's method for "
        f"{len(tests)} comparison{'s' * (len(tests) != 1)}, to a chance of 5% for any false verdict."
    )
    if len(set(tests)) > 1:
        text += f" Comparisons among the rivals share {SIDE_SHARE:.0%} of that, so their intervals are wider."
    if looks := results.plan.looks:
        text += (
            f" Looks were planned at {listed([str(len(seeds)) for seeds in looks.seeds])} seeds, which spend "
            f"{listed([f'{100 * level:.2g}%' for level in looks.levels])}. A comparison got no further seeds "
            f"once it had a verdict or was within {looks.margin:g}, so points may differ in their seeds."
        )
    return text


def plugin_sources(results: SweepResults) -> list[tuple[str, str]]:
    """The copy that a run has kept, once for each version of each file."""
    found: dict[str, str] = {}
    for one in (one for one in results.points if one.summaries):
        folder = results.folder / one.point.runs[next(iter(one.summaries))] / PLUGIN_FOLDER
        for path in sorted(folder.rglob("*.py")):
            code = path.read_text(encoding="utf-8", errors="replace")
            shown = (
                code
                if len(code) <= MAX_LISTING
                else f"{code[:MAX_LISTING]}\n... The run's folder has the rest."
            )
            found.setdefault(shown, f"{path.relative_to(folder)}, from {one.point.label}")
    return [(name, code) for code, name in found.items()]
