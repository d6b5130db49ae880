"""Fuzzy recall, after MAD (Poli et al., arXiv 2403.17844): keys and values have one to three tokens.

    a b 1 2 b 3 | b 3 a b 1 2
    - - - - - - - 3 - - 1 2 -

No key begins another, so a key's end says where its value starts.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from datamodules.corpus.packing import IGNORE
from datamodules.synthetic.task import Synthetic, require_between

LONGEST, SEPARATOR = 3, 1


class FuzzyRecall(Synthetic):
    """Pairs of a key and a value, and then the same pairs in another order, whose values are the targets.

    Args:
        key_tokens: Keys are made of so many ids. With few, no one token tells two keys apart.
        value_tokens: And values of so many others.
    """

    def __init__(self, key_tokens: int = 4, value_tokens: int = 32, context: int = 64, **task: Any) -> None:
        super().__init__(context, **task)
        require_between("key_tokens", key_tokens, 2, 1024)
        require_between("value_tokens", value_tokens, LONGEST, 1024)
        require_between("context", context, 4 * LONGEST + 1)
        self.key_tokens, self.value_tokens = key_tokens, value_tokens
        self.vocab_size = 2 + key_tokens + value_tokens

    def sample(self, generator: np.random.Generator, length: int) -> tuple[ArrayLike, ArrayLike]:
        pairs: list[tuple[list[int], list[int]]] = []
        room, values = (
            (length - 1) // 2,
            (2 + self.key_tokens + generator.permutation(self.value_tokens)).tolist(),
        )
        keys = (2 + generator.integers(self.key_tokens, size=(length, LONGEST))).tolist()
        for tokens, (of_key, of_value) in zip(
            keys, generator.integers(1, LONGEST + 1, (length, 2)), strict=True
        ):
            key = tokens[:of_key]
            clashes = any(key[: len(other)] == other[: len(key)] for other, _ in pairs)
            if not clashes and of_key + of_value <= room and of_value <= len(values):
                pairs.append((key, [values.pop() for _ in range(of_value)]))
                room -= of_key + of_value
        inputs = [token for key, value in pairs for token in key + value] + [SEPARATOR]
        targets = [IGNORE] * len(inputs)
        for key, value in (pairs[number] for number in generator.permutation(len(pairs))):
            inputs += key + value
            targets += [IGNORE] * (len(key) - 1) + value + [IGNORE]
        return inputs, targets
