"""Loss against size, and against shape at a fixed size (after Kaplan et al., arXiv 2001.08361)."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas

from lightning_modules.settings.plain import flatten
from studies.report.outcome import PointResults
from studies.report.results import SweepResults
from studies.statistics import PowerLaw, fit_power_law, frontier
from studies.sweep.sizing import ASPECT_RATIO, FFN_RATIO, HEAD_DIM, SHAPE_AXES

SIZES = ("model.shape.", "trainer.max_steps")
PAPERS_COMPUTE_EXPONENT = 0.050


@dataclass(frozen=True)
class Scaling:
    """A shape study's fits.

    Attributes:
        sizes: The points that `law` is fitted on: those off the shape axes, at the largest token budget.
        law: Loss against non-embedding parameters.
        compute_law: Loss against FLOPs along the lower envelope, where there are several budgets.
        increases: A row for each point on a shape axis, with its loss above the best of its curve.
    """

    sizes: list[PointResults]
    law: PowerLaw | None
    compute_law: PowerLaw | None
    increases: pandas.DataFrame

    @property
    def compute_exponent(self) -> float:
        return self.compute_law.exponent if self.compute_law else PAPERS_COMPUTE_EXPONENT

    @property
    def compute_for_one_percent(self) -> float:
        """The share of extra compute that makes up for 1% of loss."""
        return float(1.01 ** (1 / self.compute_exponent) - 1)

    def summary(self) -> dict[str, Any]:
        return {
            "size_law": self.law and asdict(self.law),
            "compute_exponent": self.compute_exponent,
            "compute_exponent_ci95": self.compute_law and self.compute_law.exponent_ci95,
            "compute_exponent_source": "fitted" if self.compute_law else "Kaplan et al.",
            "compute_for_one_percent": self.compute_for_one_percent,
        }


def fit_scaling(results: SweepResults) -> Scaling | None:
    """Fit the scaling laws. None if the sweep neither varies the shape nor has enough sizes to fit one."""
    shaped = [one for one in results.finished if one.point.axes.keys() & set(SHAPE_AXES)]
    plain = [one for one in results.finished if not one.point.axes.keys() & set(SHAPE_AXES)]
    families = defaultdict(list)
    for one in plain:
        settings = flatten(one.point.settings).items()
        families[repr([pair for pair in settings if not pair[0].startswith(SIZES)])].append(one)
    # A law holds among points that differ in nothing but their size and their budget.
    plain = max(families.values(), key=len, default=[])
    if not results.same_tokens or (not shaped and len(families) != 1):
        return None
    budget = max((one.point.tokens for one in plain), default=0)
    sizes = [one for one in plain if one.point.tokens == budget]
    law = fit_power_law([_size(one) for one in sizes], [_loss(one) for one in sizes])
    if not shaped and not law:
        return None
    return Scaling(sizes, law, _compute_law(plain), _increases(shaped, law))


def _compute_law(points: list[PointResults]) -> PowerLaw | None:
    flops = np.array([float(one.point.tokens * one.point.sizes["causal_flops_per_token"]) for one in points])
    losses = np.array([_loss(one) for one in points])
    envelope = frontier(flops, losses)
    # At one budget, the envelope shows the limit of the data and not that of compute.
    if len({points[index].point.tokens for index in envelope}) < 2:
        return None
    return fit_power_law(flops[envelope], losses[envelope])


def _increases(points: list[PointResults], law: PowerLaw | None) -> pandas.DataFrame:
    curves = defaultdict(list)
    for one in points:
        (axis,) = one.point.axes.keys() & set(SHAPE_AXES)
        curves[axis, one.point.label_without(axis)].append(one)
    rows = []
    for (axis, curve), members in curves.items():
        # The fit corrects for the differences in size that remain.
        ratios = [_loss(one) / (float(law(np.array(_size(one)))) if law else 1) for one in members]
        for one, ratio in zip(members, ratios, strict=True):
            sizes = one.point.sizes
            actual = {
                FFN_RATIO: sizes["ffn_width"] / sizes["width"],
                ASPECT_RATIO: sizes["width"] / sizes["layers"],
                HEAD_DIM: sizes["head_dim"],
            }
            row = {"axis": axis, "curve": curve, "attention": one.point.attention, "value": actual[axis]}
            row |= {"params_non_embedding": _size(one), "params_lookup": sizes["params_lookup"]}
            rows.append(row | {"val_loss": _loss(one), "increase": ratio / min(ratios) - 1})
    return pandas.DataFrame(rows)


def _size(one: PointResults) -> int:
    return one.point.sizes["params_non_embedding"]


def _loss(one: PointResults) -> float:
    return float(np.mean(one.values("val_loss")))
