"""What an intervention does to a probe, and what noise of the same size would do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas
from scipy.special import expit

from studies.statistics import mean_interval

Q_ANCHORED, A_ANCHORED, ALL = GROUPS = ("q_anchored", "a_anchored", "all")
SHUFFLES = 1000


def flips(clean: np.ndarray, changed: np.ndarray) -> np.ndarray:
    return np.asarray((clean > 0) != (changed > 0))


def delta_p(clean: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """In points: the change in the probability of the clean prediction. Both are logits."""
    return np.asarray(100 * (expit(changed) - expit(clean)) * np.where(clean > 0, 1, -1))


def groups_of(flipped: np.ndarray) -> dict[str, np.ndarray]:
    return {Q_ANCHORED: flipped, A_ANCHORED: ~flipped, ALL: np.ones_like(flipped)}


def effect(clean: np.ndarray, changed: np.ndarray, members: np.ndarray) -> dict[str, Any]:
    """Of one layer's logits, within a group."""
    clean, changed = clean[members], changed[members]
    changes, flipped = delta_p(clean, changed), flips(clean, changed)
    low, high = mean_interval(changes) or (None, None)
    found = {
        "n": len(changes),
        "delta_p": float(changes.mean()) if len(changes) else None,
        "low": low,
        "high": high,
    }
    return found | {
        "flips_to_wrong": int((flipped & (clean > 0)).sum()),
        "flips_to_right": int((flipped & (clean <= 0)).sum()),
    }


def null_bands(
    clean: np.ndarray, changed: np.ndarray, fold: np.ndarray, generator: np.random.Generator
) -> dict[str, dict[str, Any]]:
    """Each group's central 95% of Delta P when the logits' changes are shuffled across the samples.

    Splitting by flip makes a gap between the groups out of any noise. This shows how large. Changes stay
    within their fold, since each has a probe of its own.
    """
    means: dict[str, list[float]] = {group: [] for group in GROUPS}
    order = fold.argsort()
    clean, steps = clean[order], (changed - clean)[order]
    for _ in range(SHUFFLES):
        shuffled = clean + steps[(fold[order] + generator.random(len(fold))).argsort()]
        changes = delta_p(clean, shuffled)
        for group, members in groups_of(flips(clean, shuffled)).items():
            means[group] += [changes[members].mean()] if members.any() else []
    bands = {
        group: np.quantile(found, [0.025, 0.975]) if found else [None] * 2 for group, found in means.items()
    }
    return {group: {"null_low": low, "null_high": high} for group, (low, high) in bands.items()}


def knockout_table(
    clean: np.ndarray, knocked: np.ndarray, fold: np.ndarray, min_group: int, seed: int
) -> pandas.DataFrame:
    """The rows of `delta_p.csv`, from `[N, layers]` logits."""
    generator, rows = np.random.default_rng(seed), []
    for layer, (before, after) in enumerate(zip(clean.T, knocked.T, strict=True)):
        null = null_bands(before, after, fold, generator)
        for group, members in groups_of(flips(before, after)).items():
            row = {"layer": layer, "group": group, **effect(before, after, members), **null[group]}
            rows.append(row | {"too_small": row["n"] < min_group})
    return pandas.DataFrame(rows)


def control_table(
    clean: np.ndarray, knocked: np.ndarray, changed: Mapping[str, np.ndarray]
) -> pandas.DataFrame:
    """Other interventions' effects at each layer, within the groups that the knockout made."""
    return pandas.DataFrame(
        {
            "experiment": name,
            "layer": layer,
            "group": group,
            **effect(clean[:, layer], logits[:, layer], members),
        }
        for name, logits in changed.items()
        for layer in range(clean.shape[1])
        for group, members in groups_of(flips(clean[:, layer], knocked[:, layer])).items()
    )
