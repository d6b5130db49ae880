"""Checks of the parameters: their initial values, their gradients and their checkpoints."""

import io

import torch
from torch import Tensor

from attention.initialization import empty_tensors_as_nan
from attention.kernels import BACKENDS
from decoder import Decoder
from decoder.check.harness import (
    DOCUMENTS,
    LENGTH,
    ROWS,
    Harness,
    Violation,
    difference,
    in_chunks,
    positions_of,
    random_ids,
)
from decoder.check.selection import longest_block


def kernels(harness: Harness) -> float:
    decoder, ids = harness.decoder(), random_ids()
    positions = positions_of(DOCUMENTS)

    def results(backend: str) -> list[Tensor]:
        decoder.backend = BACKENDS[backend]
        gradients = torch.cat([t.flatten() for t in _gradients(decoder, positions).values()])
        logits = [decoder(ids), decoder(ids, positions), in_chunks(decoder, ids)]
        return [gradients, *logits]

    return max(map(difference, results("sdpa"), results("eager")))


def gradients(harness: Harness) -> None:
    _require_gradients(_gradients(harness.decoder().train()))


def learning(harness: Harness) -> None:
    """A factor that starts at zero blocks the others' gradients for a step. Two block each other forever."""
    decoder = Decoder(harness.architecture)
    decoder.backend = BACKENDS["eager"]
    for _ in range(3):
        for name, gradient in _gradients(decoder).items():
            decoder.get_parameter(name).sub_(1e-3 * gradient.sign())
    _require_gradients(_gradients(decoder))


def seeding(harness: Harness) -> None:
    def initial_weights(global_seed: int) -> dict[str, Tensor]:
        torch.default_generator.manual_seed(global_seed)
        with empty_tensors_as_nan():
            decoder = Decoder(harness.architecture)
        return dict(decoder.named_parameters()) | dict(decoder.named_buffers())

    first, second = initial_weights(1), initial_weights(2)
    if unset := [name for name, t in first.items() if t.isnan().any()]:
        raise Violation(f"Never initialised: {_listed(unset)}.")
    if unequal := [name for name, t in first.items() if not torch.equal(t, second[name])]:
        raise Violation(f"Two builds with one seed differ in {_listed(unequal)}.")


def checkpoint(harness: Harness) -> float:
    """Load into a network that has already decoded, and so may have memoised products of its old weights."""

    def logits(decoder: Decoder) -> Tensor:
        return in_chunks(decoder, random_ids(), (LENGTH - 1, 1))

    saved, loaded, file = harness.decoder(), harness.decoder(seed=1), io.BytesIO()
    torch.save({"settings": harness.architecture.to_dict(), "weights": saved.state_dict()}, file)
    file.seek(0)
    logits(loaded)
    loaded.reseed(saved.seed)
    loaded.load_state_dict(torch.load(file, weights_only=True)["weights"])
    return difference(logits(loaded), logits(saved))


@torch.enable_grad()
def _gradients(decoder: Decoder, positions: Tensor | None = None) -> dict[str, Tensor]:
    """The loss's gradient for each trainable parameter. An unused parameter gets zeros."""
    trained = {name: t for name, t in decoder.named_parameters() if t.requires_grad and t.numel()}
    # A selection needs some finished blocks to choose from.
    shape = (ROWS, max(LENGTH, 4 * longest_block(decoder))) if positions is None else positions.shape
    loss = decoder.loss(random_ids(0, shape), random_ids(1, shape), positions)
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, found, strict=True))


def _require_gradients(gradients: dict[str, Tensor]) -> None:
    if broken := [name for name, t in gradients.items() if not t.isfinite().all()]:
        raise Violation(f"NaN or infinity in the gradient of {_listed(broken)}.")
    if unused := [name for name, t in gradients.items() if not t.any()]:
        raise Violation(f"No gradient reaches {_listed(unused)}.")


def _listed(names: list[str]) -> str:
    """Name the attention's own parameters, once for all layers. If there are none, name the network's."""
    own = [name.partition(".attention.")[2] for name in names if ".attention." in name]
    return ", ".join(dict.fromkeys(own or names))
