"""What the layers that keep a state in place of a KV cache have in common."""

from torch import Tensor

from attention.base import Attention, Context, kernel_of, project
from attention.cache import Memory
from attention.cache.store import keep
from attention.errors import ConfigError, require
from attention.kernels import Kernel
from attention.precision import compute_dtype
from attention.spec import LayerSpec


class Stateful(Attention):
    """The base of `Recurrent` and `Scan`."""

    keys_in_any_order = True  # It caches none.

    def __init__(self, spec: LayerSpec) -> None:
        require(
            spec.owns_memory,
            f"{type(self).__name__} is recurrent, so it has no KV cache that layers could share. "
            "Set `model.layer_groups.share` to weights or to a submodule.",
        )
        for method in ("expand", "attend", "decode", "score_mod", "sink_logits", "weigh"):
            require(
                getattr(type(self), method) is getattr(Attention, method),
                f"{type(self).__name__} defines {method}, which belongs to softmax attention. "
                "A recurrent layer would never call it.",
            )
        super().__init__(spec)

    def _advance(self, query: Tensor, memory: Memory, kernel: Kernel, state: Memory) -> tuple[Tensor, Memory]:
        """The heads and the last state. Before the first token the state is empty."""
        raise NotImplementedError

    def forward(self, x: Tensor, context: Context, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """Returns the output, and the memory of the new tokens."""
        if context.kernel.mask.blocked:
            raise ConfigError(
                f"{type(self).__name__} is recurrent, so no pair of tokens can be masked in it."
            )
        query, memory = project(self, x, context)
        kernel, slot = kernel_of(self, x, query, memory, context), context.slot
        heads, state = self._advance(
            query.to(compute_dtype(x)), memory, kernel, slot.store.state if slot else {}
        )
        if slot is not None:
            keep(slot.store.state, state, slot.step)
        return self.output(kernel.edits("heads", heads) if kernel.edits else heads, x), memory
