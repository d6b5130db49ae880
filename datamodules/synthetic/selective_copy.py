"""Selective copying, after Mamba (Gu and Dao, arXiv 2312.00752) and MAD (Poli et al., arXiv 2403.17844).

_ 5 _ _ 3 4 _ ? ? ?
- - - - - - - 5 3 4
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from datamodules.corpus.packing import IGNORE
from datamodules.synthetic.task import FILLER, Synthetic, require_between

PROMPT = 1


class SelectiveCopy(Synthetic):
    """Tokens scattered among filler, which the model must then give in their order.

    Args:
        copied: The tokens to copy.
        vocab_size: With the filler and the prompt.
    """

    def __init__(self, copied: int = 8, vocab_size: int = 16, context: int = 32, **task: Any) -> None:
        super().__init__(context, **task)
        require_between("copied", copied, 1, max(context // 2, 1))
        require_between("vocab_size", vocab_size, 4)
        self.copied, self.vocab_size = copied, vocab_size

    def sample(self, generator: np.random.Generator, length: int) -> tuple[ArrayLike, ArrayLike]:
        inputs, targets, count = np.full(length, FILLER), np.full(length, IGNORE), self.copied
        tokens = generator.integers(2, self.vocab_size, size=count)
        inputs[np.sort(generator.permutation(length - count)[:count])] = tokens
        inputs[-count:], targets[-count:] = PROMPT, tokens
        return inputs, targets
