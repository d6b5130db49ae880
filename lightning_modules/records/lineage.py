"""The runs that a branch comes from."""

from dataclasses import dataclass

from datamodules.cache import digest
from lightning_modules.checkpoints.format import KEY
from lightning_modules.models import StoredModel
from lightning_modules.records.record import Record


@dataclass(frozen=True)
class Fork:
    """Where a branch left its parent.

    Attributes:
        parent: As it was named.
        experiment: A digest of the parent's record, which is the same on any seed.
        weights: A digest of the weights at this step.
    """

    parent: str
    step: int
    tokens: int
    experiment: str
    weights: str

    @property
    def identity(self) -> str:
        return digest([self.experiment, self.step])


def lineage_of(stored: dict[str, object]) -> list[Fork]:
    """Of a checkpoint's own entry, oldest first."""
    return [Fork(**one) for one in stored.get("lineage", ())]  # type: ignore[attr-defined]


def forked_from(parent: StoredModel, name: str) -> list[Fork]:
    stored, weights = parent.checkpoint[KEY], parent.digest()
    experiment = Record(**stored["record"]).digest() if stored["record"] else weights
    fork = Fork(name, parent.checkpoint["global_step"], stored["tokens"], experiment, weights)
    return [*lineage_of(stored), fork]
