"""The decoder: embeddings, blocks and the output head."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attention import Attention, Cache, ConfigError, Context, Kernel, Mask, Memory, Tokens, require
from attention.base import selection_of
from attention.cache import Step
from attention.kernels import BACKENDS, Backend
from attention.parallel import has_weights, parts_of
from attention.plugins.policies import Policy
from attention.precision import compute_dtype
from attention.sparse.layer import SELECTED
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
from decoder.passes import Analysis, build_pass, for_each_row
from decoder.stores import kept_tokens, warm_up_of

# The most tokens of a prompt that one pass reads into a cache.
CPU_CHUNK, GPU_CHUNK = 4096, 16_384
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
        narrow_residual: Under autocast, keep the residual stream in its type and not in fp32.
        compiled_step: The decoding step, once `compile_decoding` has been called.
        cache_policy: That of each new cache. Scoring then goes through a cache too.
        analyses: Those that are active, which edit every pass.
        steps_trained: A selection's warm-up goes by it. A training loop of your own has to set it.
    """

    def __init__(
        self, architecture: Architecture, seed: int = 0, place: Callable[[list[Block]], object] | None = None
    ) -> None:
        super().__init__()
        shape = architecture.shape
        self.architecture, self.seed = architecture, seed
        self.backend: Backend = BACKENDS["sdpa"]
        self.activation_checkpointing = False
        self.fixed_shapes = self.narrow_residual = False
        self.compiled_step: Callable[..., Tensor] | None = None
        self.cache_policy: Policy | None = None
        self.analyses: tuple[Analysis, ...] = ()
        self.steps_trained = 0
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
        self._kept = kept_tokens(architecture, [block.attention for block in self.blocks])
        self._warm_ups = [warm_up_of(block.attention) for block in self.blocks]
        self._parts = [len(parts_of(block.attention)) for block in self.blocks]

    @property
    def attentions(self) -> list[Attention]:
        """One for each store of a cache: each layer's, or the parts of a parallel one."""
        return [part for block in self.blocks for part in parts_of(block.attention)]

    @property
    def keys_in_any_order(self) -> bool:
        return all(attention.keys_in_any_order for attention in self.attentions)

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer, block in enumerate(self.blocks) if not has_weights(block.attention)]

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
        from decoder.fusion import MergeProjections  # It imports the compiler, which takes seconds.

        is_default = options.keys().isdisjoint(("backend", "mode", "options"))
        merging: dict[str, Any] = (
            {"options": {"pre_grad_custom_pass": MergeProjections()}} if is_default else {}
        )
        for block in self.blocks:
            block.compile(**options, **merging)
        self._fused_loss = compile_chunk_loss(**options)

    @property
    def has_compiled_parts(self) -> bool:
        return self._fused_loss is not None

    def forward(self, ids: Tensor, positions: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Logits `[B, T, vocabulary]`. The arguments are those of `hidden`."""
        if cache is None:
            return self.logits(self.hidden(ids, positions))
        with cache.undoing_failure(ids.shape[1]):
            return self.logits(self._read_into(cache, ids, positions))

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
            mask: Has rules or times that every layer adds to its own. There can then be no cache.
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
        require(mask is None, "A pass with a mask of its own cannot be cached.")
        with cache.undoing_failure(ids.shape[1]):
            return self._read_into(cache, ids, positions)

    def _read_into(self, cache: Cache, ids: Tensor, positions: Tensor | None) -> Tensor:
        """An analysis sees one whole pass, and so do gradients, unless a policy acts between the chunks."""
        size, length = cache.chunk or (CPU_CHUNK if ids.is_cpu else GPU_CHUNK), ids.shape[1]
        if self.analyses or torch.is_grad_enabled():
            require(
                not self.analyses or cache.policy is None or length <= size,
                f"An analysis sees one pass, and a policy reads {size} tokens in each. Feed them so.",
            )
            size = length if cache.policy is None else size
        positions, states = for_each_row(positions, ids), []
        # They are counted from the end, so that padding on the left does not move a row's chunks.
        for end in reversed(range(length, 0, -size)):
            part = slice(max(end - size, 0), end)
            chunk, own = ids[:, part], None if positions is None else positions[:, part]
            states.append(self.through(self.contexts(chunk, own, self.extend(cache, chunk, own)))[0])
        return torch.cat(states, dim=1)

    def embed(self, tokens: Tokens) -> Tensor:
        """The residual stream before the first block."""
        x: Tensor = self.embedding(tokens.ids)
        if (scale := self.architecture.shape.embedding_scale) != 1:
            x = x * scale
        if self.position_embedding is not None:
            x = x + self.position_embedding(tokens.positions)
        return x.to(compute_dtype(x)) if self.narrow_residual else x

    def through(self, contexts: list[Context], depth: int | None = None) -> tuple[Tensor, Terms]:
        """The normalised states after these many blocks, and the blocks' terms by their keys in the log."""
        x = self.embed(contexts[0].tokens)
        memory: Memory | None = None
        first: Memory = {}
        selected: Tensor | None = None
        terms: Terms = {}
        for layer, (block, context) in enumerate(zip(self.blocks, contexts[:depth], strict=False)):
            if block.attention.spec.owns_memory:
                memory = None
            if block.attention.reads_first_memory:
                context = replace(context, tokens=context.tokens.with_first_memory(first))
            if context.recording and self.steps_trained < self._warm_ups[layer]:
                context = replace(context, dense=True)
            if (selection := selection_of(block.attention)) and selection.reuse:
                context = replace(context, selected=selected)
            # A block that is computed again would append to its cache, or be recorded, again.
            once = context.slot is not None or context.kernel.edits is not None
            if self.activation_checkpointing and torch.is_grad_enabled() and not once:
                x, memory, own = checkpoint(block, x, context, memory, use_reentrant=False)
            else:
                x, memory, own = block(x, context, memory)
            if selection:
                selected = memory.pop(SELECTED, None)
            if context.kernel.edits is not None and (missed := context.kernel.edits.missed):
                raise ConfigError(
                    f"{missed[0]} cannot reach layer {layer} ({self.architecture.attention.at(layer).name}), "
                    "which computes attention in its own way. Call the kernel from `attend`, and put another "
                    "normaliser in `weigh`."
                )
            if layer == 0 and any(one.attention.reads_first_memory for one in self.blocks):
                first = (context.slot and context.slot.newest) or memory
            for key, per_token in own.items():
                terms[f"{key}/layer_{layer}"] = per_token
        return self.norm(x), terms

    def new_cache(
        self, capacity: int, chunk: int | None = None, policy: Policy | str | Mapping[str, Any] | None = None
    ) -> Cache:
        """An empty cache for sequences of up to `capacity` tokens, read `chunk` at a time at most.

        Args:
            policy: A name, or a mapping with `name` and its arguments. By default `cache_policy`.
        """
        chosen = self.cache_policy if policy is None else Policy.parse(policy)
        if chosen is None:
            return Cache(capacity, self._kept, self._identity, chunk)
        require(self.softmax_layers, f"{chosen.name} needs a KV cache, and every layer here is recurrent.")
        for layer in self.softmax_layers:
            for part in filter(has_weights, parts_of(self.blocks[layer].attention)):
                chosen.require_for(part, self.architecture.attention.at(layer).name)
        return Cache(
            capacity,
            self._kept,
            self._identity,
            chunk or chosen.chunk,
            partial(chosen.stores, self.attentions),
        )

    def extend(
        self, cache: Cache, ids: Tensor, positions: Tensor | None = None, span: int | None = None
    ) -> tuple[Cache, Step]:
        """Count these tokens into the cache, for the pass that follows. With `span`, that is static."""
        start = cache.length
        cache.extend(self._identity, self._kept, *ids.shape)
        cache.has_boundaries |= positions is not None
        times = torch.arange(start, cache.length, device=ids.device)
        # The copy in order also keeps what a backward pass needs from being overwritten.
        in_order = bool(self.analyses) or torch.is_grad_enabled() or not self.keys_in_any_order
        return cache, Step(
            times, min(span or cache.length, cache.capacity), span is not None, in_order, cache.capacity
        )

    @property
    def _identity(self) -> tuple[int, int]:
        """A copy has another address, and a later decoder at the same address has another serial number."""
        return id(self), self._serial

    def contexts(
        self,
        ids: Tensor,
        positions: Tensor | None,
        cached: tuple[Cache, Step] | None = None,
        mask: Mask | None = None,
        recording: bool = False,
    ) -> list[Context]:
        """`build_pass`, with this decoder's backend and analyses."""
        fixed = self.fixed_shapes and self.training and torch.is_grad_enabled() and cached is None
        kernel, positions = (
            Kernel(self.backend, mask or Mask(fixed_shapes=fixed)),
            for_each_row(positions, ids),
        )
        return build_pass(
            self.architecture, kernel, ids, positions, cached, self.analyses, recording, self._parts
        )
