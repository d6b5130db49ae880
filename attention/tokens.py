"""The ids and positions of a pass's tokens, and what an attention can do with them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from attention.errors import ConfigError
from attention.memo import Memo, remember
from attention.rotary import Rotary


@dataclass(frozen=True, eq=False)
class Tokens:
    """The ids and positions of the tokens along a tensor's sequence axis.

    Attributes:
        ids: `[B, T]`.
        positions: `[B, T]`, counted from the start of each token's document.
        first: Holds `first_memory`, in a layer that reads it.
    """

    ids: Tensor
    positions: Tensor
    rotary: Rotary = field(default_factory=Rotary)
    first: dict[str, Tensor] | None = None
    _memo: Memo = field(default_factory=dict, init=False, repr=False)

    def rotate(self, t: Tensor, fraction: float = 1.0) -> Tensor:
        """Apply RoPE to `[B, T, ..., D]`, or to this share of its channels, the first ones.

        Of n rotated channels, channel i pairs with channel i + n/2, as in Llama.
        """
        if fraction != 1:
            count = rotated_channels(t.shape[-1], fraction)
            return torch.cat([self.rotate(t[..., :count]), t[..., count:]], dim=-1) if count else t
        size = t.shape[-1]
        if size % 2:
            raise ConfigError(f"RoPE rotates pairs of channels, so head_dim must be even, not {size}.")
        kind = size, t.dtype, t.ndim
        cos, sin = remember(self._memo, kind, lambda: self._tables(*kind))
        # Not `roll`, which compiles to a slower loop.
        swapped = torch.cat(t.chunk(2, dim=-1)[::-1], dim=-1)
        return swapped.mul_(sin).addcmul_(t, cos)

    def shift(self, t: Tensor, by: int = 1) -> Tensor:
        """Give each token of `[B, T, ...]` the value of the one `by` before it, or zero outside its document.

        In `query` and `memory`, this needs an attention whose `lookback` covers it.
        """
        if by < 0:
            raise ConfigError(f"A shift by {by} would read the future. Shift by 0 or more.")
        if t.shape[:2] != self.ids.shape:
            raise ValueError(f"shift takes [B, T, ...], here {list(self.ids.shape)}, not {list(t.shape)}.")
        if by == 0:
            return t
        length, trailing = t.shape[1], [1] * (t.ndim - 2)
        moved = functional.pad(t, (*[0, 0] * len(trailing), min(by, length), 0))[:, :length]
        return moved.masked_fill((self.positions < by).view(*self.ids.shape, *trailing), 0)

    @property
    def first_memory(self) -> dict[str, Tensor]:
        """What `memory` returned for these tokens in the first layer. There it is empty."""
        if self.first is None:
            raise ConfigError(
                "Only query and memory can read tokens.first_memory, and only in an attention that sets "
                "reads_first_memory = True."
            )
        return self.first

    def with_first_memory(self, memory: dict[str, Tensor]) -> "Tokens":
        tokens = Tokens(self.ids, self.positions, self.rotary, memory)
        object.__setattr__(tokens, "_memo", self._memo)  # The layers still share RoPE's tables.
        return tokens

    def with_rotary(self, rotary: Rotary) -> "Tokens":
        if rotary is self.rotary or rotary == self.rotary:
            return self
        return remember(self._memo, rotary, lambda: Tokens(self.ids, self.positions, rotary, self.first))

    def between(self, start: int, end: int) -> "Tokens":
        ids, positions = self.ids[:, start:end], self.positions[:, start:end]
        return remember(self._memo, ("between", start, end), lambda: Tokens(ids, positions, self.rotary))

    def _tables(self, size: int, dtype: torch.dtype, axes: int) -> tuple[Tensor, Tensor]:
        # Angles are never stored on a module: a cast to bf16 would merge positions 256 and 257.
        exact = torch.promote_types(dtype, torch.float32)
        frequencies = self.rotary.frequencies(size, exact, self.positions.device)
        apart = torch.compiler.is_compiling() and self.positions.is_cuda and self.positions.shape[1] > 1
        cos, sin = (_waves_apart if apart else _waves)(self.positions, frequencies, self.rotary.gain, dtype)
        shape = (*self.positions.shape, *[1] * (axes - 3), size)
        return torch.cat([cos, cos], dim=-1).view(shape), torch.cat([-sin, sin], dim=-1).view(shape)


def _waves(positions: Tensor, frequencies: Tensor, gain: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    angles = positions[..., None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return (cos.to(dtype), sin.to(dtype)) if gain == 1 else ((gain * cos).to(dtype), (gain * sin).to(dtype))


# As an operator of its own. The compiler would compute the powers and cosines again for every head.
_waves_apart = torch.library.custom_op("attnlab::rope_waves", _waves, mutates_args=())
_waves_apart.register_fake(_waves)


def rotated_channels(size: int, fraction: float) -> int:
    """How many of a head's channels RoPE takes. It rounds down, as transformers does."""
    count = int(size * fraction) if 0 <= fraction <= 1 else None
    if count is None or count % 2 or (fraction and not count):
        raise ConfigError(
            f"RoPE cannot rotate {fraction:g} of {size} channels. The fraction must be from 0 to 1, and "
            "give an even number of them."
        )
    return count
