"""The difference of two models' scores on the same examples, with an interval over those examples."""

from collections.abc import Sequence

import numpy as np

from studies.evaluation.task import Score
from studies.statistics import (
    SHARE_DIFFERENCE,
    UNLIMITED,
    Interval,
    are_shares,
    mean_interval,
    paired_share_interval,
)


def paired_interval(ours: Score, theirs: Score) -> Interval | None:
    """Of ours minus theirs. None where a score is not made of its examples' terms."""
    if not len(ours.terms) == len(theirs.terms) > 0:
        return None
    gaps, both = np.subtract(ours.terms, theirs.terms), np.concatenate([ours.terms, theirs.terms])
    if np.isin(both, (0, 1)).all():
        return paired_share_interval(gaps)
    limits = SHARE_DIFFERENCE if are_shares(both, ours.higher_is_better) else UNLIMITED
    return mean_interval(gaps, limits) if np.isfinite(gaps).all() else None


def ratio_terms(amounts: Sequence[float], sizes: Sequence[float]) -> np.ndarray:
    """Terms whose mean is sum(amounts) / sum(sizes), and whose spread is its own, by the delta method."""
    ratio = sum(amounts) / sum(sizes)
    return np.asarray(ratio + (np.array(amounts) - ratio * np.array(sizes)) / np.mean(sizes))


def perplexity_terms(nats: Sequence[float], sizes: Sequence[float]) -> np.ndarray:
    """The same for exp of that ratio."""
    terms = ratio_terms(nats, sizes)
    return np.asarray(np.exp(terms.mean()) * (1 + terms - terms.mean()))
