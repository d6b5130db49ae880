"""The reference of each operation, as a backend."""

from torch import Tensor

from attention.kernels.interface import TASKS, Backend
from attention.operations import recurrence, scan, softmax
from attention.operations.mask import Mask
from attention.operations.recurrence import Updates
from attention.operations.scan import Rule, State
from attention.operations.selection import Chosen
from attention.operations.softmax import LogitChange, Parts


class Eager(Backend):
    """Runs on any device and in any dtype."""

    tasks = TASKS

    def __call__(self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float) -> Tensor:
        return softmax.reference(query, keys, values, mask, scale)

    def modified(
        self, query: Tensor, keys: Parts, values: Parts, mask: Mask, scale: float, change: LogitChange
    ) -> Tensor:
        return softmax.reference(query, keys, values, mask, scale, change)

    def selected(
        self,
        query: Tensor,
        keys: Parts,
        values: Parts,
        mask: Mask,
        scale: float,
        change: LogitChange | None,
        chosen: Chosen,
    ) -> Tensor:
        return softmax.reference(query, keys, values, chosen.narrow(mask), scale, change or LogitChange())

    def recurrent(
        self, query: Tensor, updates: Updates, mask: Mask, scale: float, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return recurrence.reference(query, updates, mask, scale, state)

    def scan(
        self, rule: Rule, query: Tensor, memory: State, mask: Mask, state: State
    ) -> tuple[Tensor, State]:
        return scan.reference(rule, query, memory, mask.positions, state)

    def keys_at_once(self, query: Tensor, keys: int) -> int:
        """It always cuts, so that `check` notices an `expand` that mixes tokens."""
        return max(keys // 3, 1)
