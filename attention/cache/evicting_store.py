"""A store that keeps a budget of tokens, oldest first. They keep their positions."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from attention.cache.eviction import Eviction, Seen
from attention.cache.policy_store import Layer, PolicyStore
from attention.cache.quantization import Quantization
from attention.cache.ring import Memory, Step
from attention.cache.store import Attended, Keys
from attention.errors import ConfigError
from attention.operations.edits import Edit, Edits
from attention.precision import at_least_fp32
from attention.tokens import Tokens

_EVERY_TOKEN = ("times", "positions", "ids", "received", "memory", "codes", "low", "step")


class EvictingStore(PolicyStore):
    """`times` and `positions` are `[B, S, G]` once each KV head has made its own choice, else `[B, S, 1]`.

    Args:
        rounding: Each token is then rounded by itself, since its neighbours come and go.
        heads_are_apart: Nothing but the kernel reads the memory, so its heads may hold different tokens.
    """

    def __init__(
        self,
        window: int | None,
        layer: Layer,
        kind: Hashable,
        eviction: Eviction,
        rounding: Quantization | None,
        heads_are_apart: bool,
    ) -> None:
        super().__init__(window, layer, kind)
        self.eviction, self.rounding, self.heads_are_apart = eviction, rounding, heads_are_apart

    def keys_for(self, tokens: Tokens, step: Step) -> Keys:
        new = {"times": step.times.expand_as(tokens.ids), "positions": tokens.positions, "ids": tokens.ids}
        times, positions, ids = (self._joined(name, t.int()[..., None]) for name, t in new.items())
        # Without a window, a query sees as many of the held tokens in one head as in any other.
        of_keys = times[..., 0] if self.window is None or times.shape[2] == 1 else times.mT
        history = Tokens(ids[..., 0].long(), positions[..., 0].long(), tokens.rotary)
        holds = times.shape[1] > len(step.times)
        return Keys(history, self.kind, (step.times[None], of_keys) if holds else None, by_head=positions)

    def append(self, memory: Memory, keys: Keys) -> Memory:
        return {name: self._appended(name, new) for name, new in memory.items()}

    def _joined(self, key: str, new: Tensor) -> Tensor:
        held = self.held.get(key, new[:, :0])
        self.held[key] = torch.cat([held, new.expand(-1, -1, *held.shape[2:])], dim=1)
        return self.held[key]

    def _appended(self, name: str, new: Tensor) -> Tensor:
        if self.rounding is None or not self.is_rounded(name, new):
            return self._joined(f"memory/{name}", new)
        for part, t in self.rounding.encode(new).items():
            self._joined(f"{part}/{name}", t)
        rounded = self.rounding.decode(self.parts(name), new.shape[-1], new.dtype)
        exact = self._joined(f"exact/{name}", new)
        self.held[f"exact/{name}"] = exact[:, -self.rounding.exact :].clone()
        places = self.held["times"] - self.held["times"][:, -1:] + exact.shape[1] - 1
        return _taken(exact, places.clamp(min=0).long()).where(_along(places >= 0, rounded), rounded)

    @torch.no_grad()
    def settle(self, attended: Attended, step: Step) -> None:
        """The score is taken at every pass, so that what it adds up is complete once it is needed."""
        eviction, times, positions = self.eviction, self.held["times"], self.held["positions"]
        ages = times[:, -1:] - times
        valid = (ages <= positions[:, -1:]) & (ages < (self.window or step.span))
        seen = self._seen(attended, step, valid)
        scores = self._scores(seen)
        if "received" in vars(seen):
            self.held["received"] = seen.received.contiguous()
        if times.shape[1] <= eviction.budget:
            return
        change, memory = attended.kernel.change, attended.memory
        alike = memory.keys() == {"k", "v"} and memory["k"].shape[:3] == memory["v"].shape[:3]
        if not (self.heads_are_apart and alike and (change is None or change.score_mod is None)):
            scores = scores.mean(dim=2, keepdim=True)
        if (scores.isnan() & valid).any():
            raise ConfigError(f"{type(eviction).__name__}.score gave NaN in layer {seen.layer}.")
        protected = (positions < eviction.keep_first) | (ages < eviction.keep_recent)
        # In fp32, so that the noise of fp64 does not decide a tie.
        ranks = scores.float().nan_to_num().where(~protected, torch.inf).where(valid, -torch.inf)
        self._keep(_best(ranks, eviction.budget))

    def _scores(self, seen: Seen) -> Tensor:
        scores, shape = self.eviction.score(seen), seen.positions.shape
        if not isinstance(scores, Tensor) or scores.shape not in (shape, (*shape[:2], 1)):
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ConfigError(
                f"{type(self.eviction).__name__}.score gave {found}, not [B, S, G] = {list(shape)}."
            )
        return at_least_fp32(scores)

    def _seen(self, attended: Attended, step: Step, valid: Tensor) -> Seen:
        queries, new = attended.query, len(step.times)
        if kept := self.eviction.kept_queries:
            queries = self._joined("queries", queries)[:, -max(kept, new) :]
            self.held["queries"] = queries[:, -kept:].clone()

        def weights() -> Tensor:
            """Of all calls of the kernel. The queries' own tokens are the newest in every head."""
            calls, count, mask = list[Tensor](), queries.shape[1], attended.kernel.mask
            chosen = attended.kernel.chosen if count == new else None  # The earlier queries' are not kept.
            if count > new:
                times = None if mask.times is None else (self.held["times"][:, -count:, 0], mask.times[1])
                positions = None if mask.positions is None else self.held["positions"][:, -count:, 0]
                mask = replace(mask, times=times, positions=positions, host_positions=None)
            watched = Edits((Edit("used_weights", calls.append, None),))
            attended.attend(queries, replace(attended.kernel, mask=mask, edits=watched, chosen=chosen))
            if not calls:
                raise ConfigError(
                    f"{type(self.layer).__name__} calls no kernel, so a policy gets no weights."
                )
            return at_least_fp32(torch.cat(calls, dim=1))

        layer, received = self.layer.spec.layer, self.held.get("received")
        expanded, positions = attended.expanded(), self.held["positions"].long()
        return Seen(layer, step.span, queries, expanded, positions, valid, weights, received, new)

    def _keep(self, places: Tensor) -> None:
        """These of the tokens, `[B, budget, 1 or G]`."""
        for key, t in self.held.items():
            form, _, name = key.partition("/")
            if name in self.layer.summed_memory:  # A token takes on the terms of those that go before it.
                sums = _taken(at_least_fp32(t).cumsum(dim=1), places)
                self.held[key] = sums.diff(dim=1, prepend=torch.zeros_like(sums[:, :1])).to(t.dtype)
            elif form in _EVERY_TOKEN:
                self.held[key] = _taken(t, places[..., :1] if form == "ids" else places)


def _best(ranks: Tensor, count: int) -> Tensor:
    """Their places along axis 1, in order. Of equal ranks, the oldest goes."""
    if ranks.shape[1] > count + 1:
        return ranks.argsort(dim=1, stable=True)[:, -count:].sort(dim=1).values
    places = torch.arange(count, device=ranks.device)[:, None]  # A decoding step needs no sort.
    return places + (places >= ranks.argmin(dim=1, keepdim=True))


def _along(index: Tensor, t: Tensor) -> Tensor:
    """`[B, S, 1 or G]`, with as many axes as t."""
    return index[..., 0] if t.ndim == 2 else index.view(*index.shape, *[1] * (t.ndim - 3))


def _taken(t: Tensor, places: Tensor) -> Tensor:
    """Not `take_along_dim`, which first wraps an index for every element."""
    if t.ndim == 4 and t.is_contiguous() and places.shape[::2] == t.shape[::2]:  # Whole vectors copy faster.
        vectors = torch.arange(t.shape[:3].numel(), device=t.device).view(t.shape[:3]).gather(1, places)
        return t.flatten(0, 2).index_select(0, vectors.flatten()).view(*places.shape, -1)
    places = _along(places, t)
    others = torch.broadcast_shapes(t[:, :1].shape, places[:, :1].shape)[2:]
    return t.expand(-1, -1, *others).gather(1, places.expand(len(t), -1, *others))
