"""A hash of whole arrays."""

import numpy as np


def mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's hash. Unlike NumPy's generators it takes a whole batch, and is the same in any version."""
    x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(x ^ (x >> np.uint64(31)))
