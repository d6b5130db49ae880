"""The decoder: embeddings, blocks and the output head."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attention import Cache, ConfigError, Context, Kernel, Mask, Memory, Recurrent, Tokens, require
from attention.kernels import BACKENDS, Backend
from attention.precision import compute_dtype
from attention.static import StaticSlot
from attention.training import ADDED_LOSS, Terms, is_loss
from decoder.architecture import Architecture
from decoder.block import Block, new_norm
from decoder.construction import build_group, initialize, is_plugin, redraw_constants, seeded
from decoder.loss import (
    ChunkLoss,
    SoftTargets,
    capped,
    compile_chunk_loss,
    require_finite,
    summed_cross_entropy,
    token_cross_entropy,
)

_SERIALS = itertools.count()


class Decoder(nn.Module):
    """A causal language model.

    Args:
        architecture: The network's settings.
        seed: Determines the initial weights, and whatever else a plugin's constructor draws.
        place: Called on each layer group as soon as it is built, so that it can be sharded before the
            next one takes memory.

    Attributes:
        backend: Computes attention. One that runs anywhere stands in for the tasks that it does not do.
        activation_checkpointing: Compute each block again in the backward pass, to save memory.
        fixed_shapes: Every training batch has the same shape, so cuDNN's planning for it pays off.
        compiled_step: The decoding step, once `compile_decoding` has been called.
    """

    def __init__(
        self, architecture: Architecture, seed: int = 0, place: Callable[[list[Block]], object] | None = None
    ) -> None:
        super().__init__()
        shape = architecture.shape
        self.architecture, self.seed = architecture, seed
        self.backend: Backend = BACKENDS["sdpa"]
        self.activation_checkpointing = False
        self.fixed_shapes = False
        self.compiled_step: Callable[..., Tensor] | None = None
        self._fused_loss: ChunkLoss | None = None
        self._serial = next(_SERIALS)

        with seeded(seed, "tables"):
            self.embedding = nn.Embedding(architecture.vocab_size, shape.width)
            self.norm = new_norm(shape)
            self.head = None if shape.tie_embeddings else nn.Embedding(architecture.vocab_size, shape.width)
            count = shape.learned_positions
            self.position_embedding = nn.Embedding(count, shape.width) if count else None
        initialize(self, "", seed, shape.layers)

        self.blocks = cast(list[Block], nn.ModuleList())
        for layers in architecture.groups:
            group = build_group(architecture, layers, seed)
            if place is not None:
                place(group)
            self.blocks.extend(group)
        windows = architecture.windows
        require(
            not any(windows) or any(windows[layer] for layer in self.softmax_layers),
            "`model.window` reaches only recurrent layers, which have no window. Leave it out.",
        )

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer, block in enumerate(self.blocks) if isinstance(block.attention, Recurrent)]

    @property
    def softmax_layers(self) -> list[int]:
        """The others, which have logits and attention weights."""
        return sorted(set(range(len(self.blocks))) - set(self.recurrent_layers))

    @property
    def head_weight(self) -> Tensor:
        """`[vocabulary, width]`."""
        return (self.embedding if self.head is None else self.head).weight

    @property
    def softcap(self) -> float | None:
        return self.architecture.shape.logit_softcap

    def logits(self, hidden: Tensor) -> Tensor:
        """From the result of `hidden`."""
        return capped(hidden @ self.head_weight.T, self.softcap)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's loss, `[N]`, from states `[N, width]`. It takes no gradients and little memory."""
        losses = token_cross_entropy(hidden, self.head_weight, targets, self.softcap)
        require_finite(losses, compute_dtype(hidden))
        return losses

    def reseed(self, seed: int) -> None:
        """Before loading the weights of a decoder with this seed, take on its tensors that are not saved."""
        if seed != self.seed:
            # Last to first, so that a shared module ends with the values of its group's first layer.
            for layer, block in reversed(list(enumerate(self.blocks))):
                if is_plugin(self.architecture, layer):
                    redraw_constants(block.attention, self.architecture, layer, seed)
        self.seed = seed

    def compile_parts(self, **options: Any) -> None:
        """Compile each block and the loss, with these options of `torch.compile`.

        The blocks share one graph, and are compiled in place so that checkpoints keep their names.
        """
        for block in self.blocks:
            block.compile(**options)
        self._fused_loss = compile_chunk_loss(**options)

    def stack_projections(self) -> None:
        """Let an eager decoding step on a CPU take one product for the projections that share an input.

        Their weights then share storage, so do this after any cast, and not to a model that is sharded.
        """
        if self.head_weight.is_cpu:
            for block in self.blocks:
                block.stack_projections()

    def forward(self, ids: Tensor, positions: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Logits `[B, T, vocabulary]`. The arguments are those of `hidden`."""
        with nullcontext() if cache is None else cache.undoing_failure():
            return self.logits(self.hidden(ids, positions, cache))

    def loss(
        self,
        ids: Tensor,
        targets: Tensor,
        positions: Tensor | None = None,
        log: dict[str, Tensor] | None = None,
        teacher: SoftTargets | None = None,
    ) -> Tensor:
        """The cross-entropy in nats, summed over the targets that are not negative.

        In training, the terms of `Attention.add_loss` are in its gradient, but not in its value.

        Args:
            log: In training, gets the mean per target of those terms and of each `Attention.log_value`.
            teacher: Makes the loss the KL divergence from this model's predictions, at the same tokens.
        """
        recording = self.training and torch.is_grad_enabled()
        hidden, terms = self.through(self.contexts(ids, positions, recording=recording))
        nats = summed_cross_entropy(
            hidden.flatten(0, 1), self.head_weight, targets.flatten(), self._fused_loss, self.softcap, teacher
        )
        if not terms:
            return nats
        scored = targets >= 0
        sums = {key: torch.where(scored, per_token, 0).sum() for key, per_token in terms.items()}
        if losses := [total for key, total in sums.items() if is_loss(key)]:
            added = sums[ADDED_LOSS] = torch.stack(losses).sum()
            nats = nats + (added - added.detach())
        if log is not None:
            count = scored.sum().clamp(min=1)
            log.update({key: total.detach() / count for key, total in sums.items()})
        return nats

    def hidden(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        depth: int | None = None,
        mask: Mask | None = None,
    ) -> Tensor:
        """The normalised final states, `[B, T, width]`.

        Args:
            ids: `[B, T]`.
            positions: `[B, T]`, on any device. A 0 starts a document, which sees nothing before it.
                By default each row is one document, or continues the one in the cache.
            cache: The KV cache of the earlier tokens. These tokens are appended to it, unless the pass fails.
            depth: Stop after this many blocks. There can then be no cache.
            mask: Replaces the document and window masks in every layer.
        """
        layers = len(self.blocks)
        if depth is not None and not 0 <= depth <= layers:
            raise ConfigError(f"The depth must be from 0 to {layers}, not {depth}.")
        if cache is None:
            return self.through(self.contexts(ids, positions, mask=mask), depth)[0]
        require(
            depth in (None, layers),
            "A pass that stops early would leave the later layers' cache behind. Pass no cache, or no depth.",
        )
        require(
            mask is None or cache.is_complete,
            "The mask would replace the window, but the cache has dropped the tokens outside that.",
        )
        self.claim(cache, len(ids))
        with cache.undoing_failure():
            return self.through(self.contexts(ids, positions, cache, mask))[0]

    def embed(self, tokens: Tokens) -> Tensor:
        """The residual stream before the first block."""
        x: Tensor = self.embedding(tokens.ids)
        if (scale := self.architecture.shape.embedding_scale) != 1:
            x = x * scale
        return x if self.position_embedding is None else x + self.position_embedding(tokens.positions)

    def through(self, contexts: list[Context], depth: int | None = None) -> tuple[Tensor, Terms]:
        """The normalised states after these many blocks, and the blocks' terms by their keys in the log."""
        x = self.embed(contexts[0].tokens)
        memory: Memory | None = None
        first: Memory = {}
        terms: Terms = {}
        for layer, (block, context) in enumerate(zip(self.blocks, contexts[:depth], strict=False)):
            if block.attention.spec.owns_memory:
                memory = None
            if block.attention.reads_first_memory:
                context = replace(context, tokens=context.tokens.with_first_memory(first))
            # A block that is computed again would append to its cache again.
            if self.activation_checkpointing and torch.is_grad_enabled() and context.slot is None:
                x, memory, own = checkpoint(block, x, context, memory, use_reentrant=False)
            else:
                x, memory, own = block(x, context, memory)
            if layer == 0 and any(one.attention.reads_first_memory for one in self.blocks):
                newest = context.slot.newest if isinstance(context.slot, StaticSlot) else None
                first = newest or {name: t[:, -x.shape[1] :] for name, t in memory.items()}
            for key, per_token in own.items():
                terms[f"{key}/layer_{layer}"] = per_token
        return self.norm(x), terms

    def new_cache(self, capacity: int) -> Cache:
        """An empty cache for sequences of up to `capacity` tokens."""
        return Cache(capacity, self._cached_tokens, self._identity)

    def claim(self, cache: Cache, rows: int) -> None:
        """Raise unless this decoder can append a batch of so many rows to the cache."""
        cache.claim(self._identity, self._cached_tokens, rows)

    @property
    def _identity(self) -> tuple[int, int]:
        """A copy has another address, and a later decoder at the same address has another serial number."""
        return id(self), self._serial

    @property
    def _cached_tokens(self) -> list[int | None]:
        """How many of the newest tokens each layer's cache must keep. None means all."""
        kept = self.architecture.windows
        if self.architecture.layer_groups.share == "cache":
            for layers in self.architecture.groups:
                windows = [kept[layer] or 0 for layer in layers]
                kept[layers[0]] = max(windows) if all(windows) else None
        for layer in self.recurrent_layers:
            kept[layer] = 1  # For the position of the next token.
        return kept

    def contexts(
        self,
        ids: Tensor,
        positions: Tensor | None,
        cache: Cache | None = None,
        mask: Mask | None = None,
        recording: bool = False,
    ) -> list[Context]:
        """What each block gets beside the residual stream."""
        if positions is not None and positions.shape != ids.shape:
            if positions.shape != (1, ids.shape[1]):
                raise ConfigError(f"Positions {list(positions.shape)} do not fit ids {list(ids.shape)}.")
            positions = positions.expand_as(ids)
        has_boundaries = positions is not None
        host_positions = positions if positions is not None and positions.is_cpu else None
        tokens, history = self._tokens(ids, positions, cache)
        if cache is not None:
            has_boundaries = cache.has_boundaries = cache.has_boundaries or has_boundaries
        # Only a long sequence needs a look at its positions, which waits for the device.
        positions = tokens.positions if positions is None else positions
        limit, length = self.architecture.shape.learned_positions, cache.length if cache else ids.shape[1]
        if limit and length > limit and (positions.is_meta or positions.max() >= limit):
            raise ConfigError(
                f"The model has learned {limit:,} positions, and cannot read {length:,} tokens. "
                "Shorten the context, the prompt or what is generated."
            )

        windows = self.architecture.windows
        fixed = self.fixed_shapes and self.training and torch.is_grad_enabled() and cache is None
        documents = tokens.positions if has_boundaries else None
        # Layers with the same window share a mask, so that the backend translates it once.
        masks = {w: mask or Mask(documents, w, host_positions, fixed_shapes=fixed) for w in set(windows)}
        return [
            Context(
                tokens.with_rotary(rotary := self.architecture.rotary_at(layer)),
                history.with_rotary(rotary),
                Kernel(self.backend, masks[w]),
                cache.slots[layer] if cache else None,
                recording,
            )
            for layer, w in enumerate(windows)
        ]

    def _tokens(self, ids: Tensor, positions: Tensor | None, cache: Cache | None) -> tuple[Tokens, Tokens]:
        """The tokens of this pass, and the cached ones followed by them."""
        rotary = self.architecture.rotary
        if positions is None:
            if cache is not None and ids.shape[1] == 1 and not torch.is_grad_enabled():
                return cache.step(ids, rotary)
            start = 0 if cache is None else cache.next_position()
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids) + start
        tokens = Tokens(ids, positions.to(ids.device, non_blocking=True), rotary)
        return tokens, tokens if cache is None else cache.advance(tokens)
