"""Multi-hop lookup, after Depo (Allen-Zhu, Physics of Language Models 4.1): follow the links of a cycle.

With the links a -> c, b -> a and c -> b, and queries that each name a node and a number of hops:

    a c b a c b a2 b1
    - - - - - - b  a
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from datamodules.corpus.packing import IGNORE
from datamodules.synthetic.task import Synthetic, require_between


class MultiHop(Synthetic):
    """The links of a random cycle in random order, and then different queries, as many as fit.

    Args:
        nodes: Those of the cycle.
        hops: A query follows from 1 to so many links.
    """

    def __init__(self, nodes: int = 10, hops: int = 2, context: int = 36, **task: Any) -> None:
        super().__init__(context, **task)
        require_between("nodes", nodes, 3, max(context // 2 - 1, 3))
        require_between("hops", hops, 1, nodes - 1)
        self.nodes, self.hops = nodes, hops
        # A node has an id as a link's start, another as its end, and one for each number of hops in a query.
        self.vocab_size = 1 + (2 + hops) * nodes

    def sample(self, generator: np.random.Generator, length: int) -> tuple[ArrayLike, ArrayLike]:
        nodes = self.nodes
        cycle, order = 1 + generator.permutation(nodes), generator.permutation(nodes)
        links = np.stack([cycle[order], nodes + cycle[(order + 1) % nodes]], axis=1).ravel()
        asked = generator.permutation(nodes * self.hops)[: length - len(links)]
        hops, starts = 1 + asked // nodes, asked % nodes
        queries, answers = (1 + hops) * nodes + cycle[starts], nodes + cycle[(starts + hops) % nodes]
        return np.concatenate([links, queries]), np.concatenate([np.full(len(links), IGNORE), answers])
