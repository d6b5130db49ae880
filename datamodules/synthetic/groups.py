"""State tracking: each target is the product of the elements so far (Siems et al., arXiv 2502.10297).

A sequence opens with a token of its own, at which a recurrence can write the state that it then turns.
"""

from itertools import accumulate, permutations

import numpy as np
from numpy.typing import ArrayLike

from datamodules.corpus.packing import IGNORE
from datamodules.synthetic.task import Synthetic

ORDERS = list(permutations(range(3)))
# The number of the permutation that applies `first`, and then `second`.
PRODUCTS = [[ORDERS.index(tuple(second[n] for n in first)) for second in ORDERS] for first in ORDERS]


class Parity(Synthetic):
    """Random bits, and after each whether the number of ones so far is odd."""

    vocab_size = 3

    def sample(self, generator: np.random.Generator, length: int) -> tuple[ArrayLike, ArrayLike]:
        bits = generator.integers(2, size=length - 1)
        return [2, *bits], [IGNORE, *bits.cumsum() % 2]


class S3(Synthetic):
    """Random permutations of three things, and after each their product so far. Their order matters."""

    vocab_size = len(ORDERS) + 1

    def sample(self, generator: np.random.Generator, length: int) -> tuple[ArrayLike, ArrayLike]:
        elements = generator.integers(len(ORDERS), size=length - 1).tolist()
        products = accumulate(elements, lambda first, second: PRODUCTS[first][second])
        return [len(ORDERS), *elements], [IGNORE, *products]
