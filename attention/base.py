"""The base class of every attention."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from attention.cache import Memory, length_of
from attention.cache.store import Attended
from attention.context import Context as Context
from attention.errors import require
from attention.initialization import attention_rule
from attention.kernels import Kernel, LogitChange, ScoreMod, Task
from attention.precision import compute_dtype
from attention.rotary import Rotary
from attention.sparse.layer import SELECTED, with_selection
from attention.sparse.selection import Index, Selection
from attention.spec import LayerSpec
from attention.teacher import Teacher
from attention.tokens import Tokens
from attention.training import ADDED_LOSS, ParameterSettings, Recorder, Terms

# Each of these is derived from the listed ones. A subclass that overrides any of those does not
# inherit it, since it would no longer compute the same function.
_FUNCTION = ("query", "memory", "expand", "attend", "weigh", "output", "forward")
_DERIVED_FROM = {
    "decode": ("expand", "attend"),
    "keys_in_any_order": ("expand", "attend", "decode", "score_mod", "weigh", "forward"),
    "takes_gaps": ("score_mod",),
    "bilinear_forms": ("query", "memory", "expand", "attend"),
    "as_teacher": _FUNCTION,
    "start_from": ("query", "memory", "expand"),
    "llama_weights": (*_FUNCTION, "score_mod", "sink_logits"),
    "kernel_task": ("score_mod", "sink_logits", "weigh"),
}
# `decode` saves rebuilding the keys, which costs little beside more queries than this.
MOST_DECODED_QUERIES = 1024


class Attention(nn.Module):
    """Softmax attention, defined by its queries (`query`) and by what it caches for each token (`memory`).

    Shapes use B for the batch, T for new tokens, S for cached and new tokens together, and H for query heads.

    Attributes:
        scale: Multiplies the logits. None means 1 / sqrt(Dk), where Dk is the size of a query head.
        lookback: The furthest that `query` or `memory` reads back, through `tokens.shift` or a `ShortConv`.
        reads_first_memory: Whether `query` or `memory` reads `tokens.first_memory`.
        keys_in_any_order: What reads the memory takes each token by itself, wherever it stands. A step then
            reads the cache without a copy, and prompts share their prefixes. It is false in a subclass that
            overrides such a method and does not set it.
        takes_gaps: `score_mod` stays right when a cache policy has evicted tokens. It too is false in a
            subclass that overrides that method and does not set it.
        summed_memory: Entries of the memory that are read as running sums. An evicted token leaves its term
            to the next one, and none is quantized.
        selection: Makes each query attend only to the keys that `select` scores highest.
        select: `select(x, query, pooled, tokens)` scores each block for some of the queries, as
            `[B, 1 or G or H, T, N]`. Its inputs are detached.
        pool: `pool(blocks)` sums up the memory of finished blocks, `[B, N, block_size, ...]`, as
            `[B, N, ...]`. The result is cached. Without this method it is the mean.
        matrix_stacks: Names of `[..., out, in]` parameters that Muon should treat as matrices.
        conversion_defaults: Arguments whose defaults differ when a pretrained layer is converted to this one.
        set_by_constructor: Names of the parameters to which a plugin's constructor gave values of its own.
        parameter_settings: What `configure_parameters` was given, by the parameters' names.
    """

    scale: float | None = None
    lookback: int = 0
    reads_first_memory: bool = False
    keys_in_any_order: bool = True
    takes_gaps: bool = True
    summed_memory: tuple[str, ...] = ()
    # These three have no default, which would hide a dense plugin's submodule of such an everyday name.
    selection: Selection
    select: Callable[..., Tensor]
    pool: Callable[..., Memory]
    matrix_stacks: ClassVar[tuple[str, ...]] = ()
    conversion_defaults: ClassVar[Mapping[str, Any]] = {}
    set_by_constructor: frozenset[str] = frozenset()
    parameter_settings: Mapping[str, ParameterSettings] = {}
    _recorder: Recorder | None = None
    _index = Index()

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.out = nn.Linear(spec.heads * spec.head_dim, spec.width, bias=False)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        def owner(member: str) -> type:
            return next(parent for parent in cls.__mro__ if member in vars(parent))

        def was_written_for(derived: type, source: type) -> bool:
            """An attention knows only its own parents. A mixin is taken to know all that follows it."""
            if issubclass(derived, Attention):
                return issubclass(derived, source)
            return cls.__mro__.index(derived) <= cls.__mro__.index(source)

        for member, sources in _DERIVED_FROM.items():
            if not all(was_written_for(owner(member), owner(source)) for source in sources):
                default = getattr(Attention, member)
                setattr(cls, member, False if default is True else default)

    def query(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Map `[B, T, width]` to the queries, `[B, T, H, Dk]`, token by token but for `lookback`."""
        raise NotImplementedError(f"{type(self).__name__} must define query(x, tokens).")

    def memory(self, x: Tensor, tokens: Tokens) -> Memory:
        """Map `[B, T, width]` to the `[B, T, ...]` tensors that the KV cache stores, also token by token."""
        raise NotImplementedError(f"{type(self).__name__} must define memory(x, tokens).")

    def expand(self, memory: Memory, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Turn the memory into keys `[B, S, Gk, Dk]` and values `[B, S, Gv, Dv]`. Gk and Gv divide H."""
        return memory["k"], memory["v"]

    def score_mod(self, memory: Memory, tokens: Tokens) -> ScoreMod | None:
        """A function `f(score, batch, head, query, key)` that changes each scaled logit, or None.

        `query` and `key` both index the time axis of `memory` and `tokens`. All four indices broadcast.
        """
        return None

    def sink_logits(self) -> Tensor | None:
        """`[H]`: one more logit in each head's softmax, with no value behind it. Or None."""
        return None

    def weigh(self, logits: Tensor, visible: Tensor) -> Tensor:
        """The attention weights, from whole rows of logits `[B, H, T, S]` in fp32, with their keys in order.

        `visible` broadcasts to that shape. Elsewhere the logit is the lowest finite number, and the weight
        becomes zero whatever this returns.
        """
        return logits.softmax(dim=-1)

    def attend(self, query: Tensor, memory: Memory, tokens: Tokens, kernel: Kernel) -> Tensor:
        """The heads' outputs, `[B, T, H, Dv]`, in training and in decoding. It may call the kernel often."""
        return kernel(query, *self.expand(memory, tokens))

    def decode(self, query: Tensor, memory: Memory, tokens: Tokens, kernel: Kernel) -> Tensor:
        """`attend`, for a few queries against a KV cache. Override this where there is a faster way."""
        return self.attend(query, memory, tokens, kernel)

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        """Project the heads' outputs, `[B, T, H, Dv]`, to `[B, T, width]`."""
        return cast(Tensor, self.out(heads.flatten(2)))

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Set one of this module's parameters in place, drawing from `generator` only.

        By default it gets the shared rule, unless the constructor has set it.
        """
        if name not in self.set_by_constructor:
            attention_rule(self, self.spec, name, tensor, generator)

    def bilinear_forms(self) -> tuple[Tensor, Tensor] | None:
        """W_Q and W_K, each `[H, width, D]`, without norms and RoPE. None if the logits are not bilinear."""
        return None

    def llama_weights(self) -> dict[str, Tensor] | None:
        """The weights under the names of Llama's `self_attn`. None if Llama cannot express this layer."""
        return None

    def as_teacher(self, moments: Tensor, rotary: Rotary) -> Teacher | None:
        """This layer as plain matrices, for inputs with these moments. None if it has no such form."""
        return None

    def start_from(self, teacher: Teacher) -> bool:
        """In a conversion, set the weights by a closed form, and say whether there was one.

        The teacher's weights have already been copied wherever they fit.
        """
        return False

    def kernel_task(self) -> Task:
        """What this layer needs of a kernel."""
        if selection_of(self):
            return "selection"
        if type(self).weigh is not Attention.weigh:
            return "weigh"
        changes = type(self).score_mod is not Attention.score_mod or self.sink_logits() is not None
        return "score_mod" if changes else "softmax"

    def split_heads(self, t: Tensor) -> Tensor:
        """Reshape `[..., n * head_dim]` to `[..., n, head_dim]`."""
        return torch.unflatten(t, -1, (-1, self.spec.head_dim))

    def add_loss(self, name: str, value: Tensor) -> None:
        """Add the mean of `[B, T, ...]` over the scored tokens, or a scalar, to the training loss."""
        if self._recorder is not None:
            self._recorder.add(f"{ADDED_LOSS}/{name}", value)

    def log_value(self, name: str, value: Tensor | float) -> None:
        """In training, log the mean of `[B, T, ...]` over the scored tokens, or a scalar, for this layer."""
        if self._recorder is not None:
            self._recorder.add(name, value.detach() if isinstance(value, Tensor) else value)

    def configure_parameters(
        self,
        part: nn.Parameter | nn.Module,
        *,
        lr_factor: float | None = None,
        weight_decay: bool | None = None,
        muon: bool | None = None,
    ) -> None:
        """In the constructor, say how a parameter, or each one of a submodule, is to be optimized.

        Args:
            lr_factor: Multiplies its learning rate.
            weight_decay: False keeps it from weight decay.
            muon: False gives it to AdamW, at AdamW's rate.
        """
        chosen = set(part.parameters()) if isinstance(part, nn.Module) else {part}
        names = [name for name, parameter in self.named_parameters() if parameter in chosen]
        require(
            len(names) == len(chosen),
            "configure_parameters takes a parameter or a submodule that the attention already holds, "
            "such as self.gate or self.gate.bias.",
        )
        require(0 <= (lr_factor or 0) < math.inf, f"lr_factor must be 0 or more, not {lr_factor}.")
        require(weight_decay in (None, True, False), f"weight_decay is True or False, not {weight_decay}.")
        given: dict[str, Any] = {"lr_factor": lr_factor, "weight_decay": weight_decay, "muon": muon}
        changes = {key: value for key, value in given.items() if value is not None}
        settings = self.parameter_settings
        self.parameter_settings = {
            **settings,
            **{name: replace(settings.get(name, ParameterSettings()), **changes) for name in names},
        }

    def forward(self, x: Tensor, context: Context, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """Attend over this layer's memory, or an earlier layer's. Returns the output and that memory."""
        query, own = project(self, x, context, with_memory=memory is None)
        if memory is None:
            if context.recording and self._index.reads_input:  # The indexer's loss must stop at this layer.
                apart = self.memory(x.detach(), context.tokens)
                own = own | {name: apart[name] for name in self._index.entries}
            # CUDA's autocast returns fp32 from torch's norms, which would double their part of the cache.
            # Training casts too, so that it computes the same values as generation.
            memory = {name: t.to(compute_dtype(t)) if t.is_floating_point() else t for name, t in own.items()}
            if context.slot is not None:
                memory = context.slot.append(memory)
        history, slot = context.history, context.slot
        kernel = kernel_of(self, x, query, memory, context)
        decoding = x.shape[1] < length_of(memory) and x.shape[1] <= MOST_DECODED_QUERIES
        heads = (self.decode if decoding else self.attend)(query, memory, history, kernel)
        if slot is not None:
            expanded, again = (
                partial(self.expand, memory, history),
                lambda q, k: self.attend(q, memory, history, k),
            )
            slot.store.settle(Attended(query, memory, kernel, expanded, again), slot.step)
        output = self.output(kernel.edits("heads", heads) if kernel.edits else heads, x)
        return output, memory if kernel.chosen is None else memory | {SELECTED: kernel.chosen.starts}


def selection_of(attention: Attention) -> Selection | None:
    selection = getattr(attention, "selection", None)
    return selection if isinstance(selection, Selection) else None


def pools(attention: Attention) -> bool:
    """Whether it selects among summaries, and not among the tokens' own memory."""
    selection = selection_of(attention)
    return selection is not None and (selection.block_size > 1 or hasattr(attention, "pool"))


def project(
    attention: Attention, x: Tensor, context: Context, with_memory: bool = True
) -> tuple[Tensor, Memory]:
    """The new tokens' queries and memory. With a cache, the inputs that `lookback` asks for come before x."""
    length, tokens = x.shape[1], context.tokens
    if attention.lookback and context.slot is not None:
        x, tokens = context.slot.look_back(x, tokens, attention.lookback)
    query, memory = attention.query(x, tokens), attention.memory(x, tokens) if with_memory else {}
    if x.shape[1] == length:
        return query, memory
    return query[:, -length:], {name: t[:, -length:] for name, t in memory.items()}


def kernel_of(attention: Attention, x: Tensor, query: Tensor, memory: Memory, context: Context) -> Kernel:
    """The context's kernel, with the layer's scale, its changes to the logits and its selection."""
    score_mod, sinks = attention.score_mod(memory, context.history), attention.sink_logits()
    weigh = None if type(attention).weigh is Attention.weigh else attention.weigh
    plain = score_mod is None and sinks is None and weigh is None
    scale = query.shape[-1] ** -0.5 if attention.scale is None else attention.scale
    change = None if plain else LogitChange(score_mod, sinks, weigh)
    kernel = Kernel(context.kernel.backend, context.kernel.mask, scale, change, context.kernel.edits)
    if selection_of(attention):
        return with_selection(attention, x, query, memory, kernel, context, pools(attention))
    return kernel


def call_layer(
    attention: Attention, x: Tensor, context: Context, memory: Memory | None
) -> tuple[Tensor, Memory, Terms]:
    """Call a layer, and also return its loss terms and logged values.

    As outputs they are part of a compiled graph, and activation checkpointing cannot count them twice.
    """
    if not context.recording:
        output, used = attention(x, context, memory)
        return output, used, {}
    recorder = attention._recorder = Recorder(x)
    try:
        output, used = attention(x, context, memory)
    finally:
        attention._recorder = None
    return output, used, recorder.terms()
