"""A converted sparse model beside the dense one that it came from, and beside a window of the same budget."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas
import torch
from torch import Tensor

from attention import ConfigError, Context
from attention.base import selection_of
from attention.operations.edits import Edit
from attention.parallel import parts_of
from datamodules.progress import say
from decoder import Decoder
from decoder.analysis.editing import analysing, with_edit
from decoder.description import skeleton
from lightning_modules.experiment.publishing import publishing
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.hardware.devices import best_device
from lightning_modules.hardware.matmul import matmul_library, using_library
from lightning_modules.models import StoredModel, open_model
from lightning_modules.records.caveats import footnote
from lightning_modules.reporting.figures import new_figure, save_figure, write_csv
from studies.evaluation.examples import examinee_of, pose
from studies.evaluation.needle import Needles
from studies.evaluation.pairing import paired_interval
from studies.evaluation.position import LossByPosition
from studies.evaluation.settings import POSITION, Evaluation
from studies.evaluation.task import LoadedModel, Row, Work

FOLDER, FIGURE = "selection", "attention_held"
EXAMPLES, PASSAGES_FOR_SHARES, BATCH_TOKENS = 10, 2, 2048
# A window without the first tokens, which serve as sinks, would be a straw man.
SINKS = 4


def beside_dense(run: Path, source: str, context: int) -> dict[str, Any]:
    """Write the comparison into the run's folder.

    Args:
        context: That of the conversion. The comparison takes at least four times the budget.
    """
    model = open_model(run)
    selections = [
        next(filter(None, map(selection_of, parts_of(block.attention))), None)
        for block in skeleton(model.architecture).blocks
    ]
    budgets, top_k = {}, 0
    for layer, one in ((layer, one) for layer, one in enumerate(selections) if one):
        budgets[layer] = top_k = top_k if one.reuse else one.top_k
    folder, digest = RunFolder(run / FOLDER), model.digest()
    if (earlier := folder.summary_if_whole()).get("model_digest") == digest:
        return earlier
    device, context = torch.device(best_device()), min(max(context, 4 * max(budgets.values())), model.context)
    works, scores, shares = list(_works(model, context)), list[Row](), list[Row]()
    with torch.no_grad(), using_library(matmul_library(device)):
        dense = open_model(source).load(device)
        found = {"dense": _scored("dense", dense, model, works)}
        with analysing(dense, budgets, partial(_in_a_window, budgets)):
            found["window"] = _scored("window", dense, model, works)
        del dense
        found["selection"] = _scored("selection", decoder := model.load(device), model, works)
        for work in (work for work in works if isinstance(work, LossByPosition)):
            shares = _shares(decoder, budgets, work)
    for name, own in found.items():
        for (task, metric), score in own.items():
            theirs = found["dense"][task, metric]
            row = {"model": name, "task": task, "metric": metric, "value": score.value, "ci95": score.ci95}
            differs = {"delta": score.value - theirs.value, "delta_ci95": paired_interval(score, theirs)}
            scores.append(row | (differs if name != "dense" else dict.fromkeys(differs)))
    with folder.lock(), publishing(folder.path) as draft:
        facts = {"context": context, "model_digest": digest, "caveats": model.caveats}
        summary = draft.run.write_summary({"scores": scores, "attention_held": shares} | facts, device)
        write_csv(pandas.DataFrame(scores), draft.path / "scores.csv")
        if shares:
            with draft.drawing(f"{FIGURE}.png"):
                _draw(pandas.DataFrame(shares), draft.path, footnote([(run.name, model.caveats)]))
    return summary


def _works(model: StoredModel, context: int) -> Iterator[Work]:
    """Only the needles of the whole context, since a short haystack fits the budget."""
    for task in (POSITION, "needle"):
        try:
            (work,) = pose(Evaluation([task], EXAMPLES, context), {"": examinee_of(model, context)}).works[""]
        except ConfigError:
            say(f"The selection is not scored on {task}, which has no examples of {context:,} tokens.")
            continue
        if isinstance(work, Needles):
            parts = ("haystacks", "prompts", "questions")
            work = replace(work, **{name: getattr(work, name)[-EXAMPLES:] for name in parts})
        yield work


def _scored(name: str, decoder: Decoder, model: StoredModel, works: list[Work]) -> dict[tuple[str, str], Any]:
    loaded = LoadedModel(name, decoder, model.tokenizer, model.context, BATCH_TOKENS)
    return {(one.task, score.metric): score for work in works for one in work(loaded) for score in one.scores}


def _outside(
    context: Context, budget: int, rows: slice = slice(None), columns: slice = slice(None)
) -> Tensor:
    sinks, keys = min(SINKS, budget // 2), context.history.positions[:, None, None, columns]
    return (keys >= sinks) & (keys <= context.tokens.positions[:, None, rows, None] - (budget - sinks))


def _in_a_window(budgets: Mapping[int, int], layer: int, context: Context) -> Context:
    def rule(query: Tensor, keys: int, rows: slice, columns: slice) -> Tensor:
        return _outside(context, budgets[layer], rows, columns)

    mask = replace(context.kernel.mask, rules=(*context.kernel.mask.rules, rule))
    return replace(context, kernel=replace(context.kernel, mask=mask))


def _shares(decoder: Decoder, budgets: Mapping[int, int], passages: LossByPosition) -> list[Row]:
    """Of the weight that a layer's dense attention would give, for the queries beyond the budget."""
    found = defaultdict[tuple[int, str], list[float]](list)

    def measure(layer: int, attend: Callable[[Context], object], context: Context) -> None:
        calls: dict[bool, list[Tensor]] = {False: [], True: []}
        for dense, own in calls.items():
            changed = replace(context, dense=True, selected=None) if dense else context
            attend(with_edit(changed, Edit("logits", own.append, None)))
        budget, weights = budgets[layer], calls[True][0].float().softmax(dim=-1)
        seen = torch.stack(calls[False]).isfinite().any(dim=0)
        for name, held in (("selection", seen), ("window", ~_outside(context, budget))):
            if weights.shape[2] > budget:
                found[layer, name].append(float((weights * held)[:, :, budget:].sum(dim=-1).mean()))

    with _before_each(decoder, budgets, measure):
        for row in passages.rows[:PASSAGES_FOR_SHARES].tolist():
            decoder.hidden(torch.tensor([[*passages.opening, *row[:-1]]], device=decoder.head_weight.device))
    return [{"layer": layer, "model": name, "share": fmean(each)} for (layer, name), each in found.items()]


@contextmanager
def _before_each(decoder: Decoder, layers: Mapping[int, int], measure: Callable[..., None]) -> Iterator[None]:
    def hook(layer: int, attention: Any, given: tuple[Any, ...]) -> None:
        x, context, memory = given
        measure(layer, lambda changed: attention.forward(x, changed, memory), context)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                decoder.blocks[layer].attention.register_forward_pre_hook(partial(hook, layer))
            )
        yield


def _draw(shares: pandas.DataFrame, folder: Path, caveats: str) -> None:
    figure, (axes,) = new_figure(size=(6.5, 3.2))
    for name, style in (("selection", "o-"), ("window", "s--")):
        own = shares[shares["model"] == name]
        label = name if name == "selection" else "the first tokens and a window"
        axes.plot(own["layer"], own["share"], style, markersize=4, label=label)
    axes.set(xlabel="layer", ylabel="share of dense attention held", ylim=(0, 1.02))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(frameon=False, fontsize=8, loc="lower left")
    save_figure(figure, shares, folder / FIGURE, caveats)
