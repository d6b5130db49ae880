"""Matrix products that stay fast for the few rows of a decoding step."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

FEW_ROWS = 64
VERY_FEW_ROWS = 12
BLOCK = 32
# Below this many weights, a product is over before the threads have started.
SMALL = 2**15
_ON_AMD = torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")
# For each input in `one_product`, by its id: its products with stacked weights, by their address.
_products: dict[int, dict[int, Tensor]] = {}


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, on a CPU up to twice as fast for a few rows."""
    faster = _has_few_rows(x) and weight.numel() >= SMALL
    return _for_few_rows(x, weight) if faster else functional.linear(x, weight)


def _has_few_rows(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and x.is_cpu and x.numel() <= FEW_ROWS * x.shape[-1]


def _for_few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Even a view takes some microseconds here, so each path has as few operations as it can."""
    (outputs, width), leading = weight.shape, x.shape[:-1]
    count, blocks = x.numel() // x.shape[-1], 0 if outputs % BLOCK else outputs // BLOCK
    rows = x.reshape(count, width).contiguous()
    if blocks and count == 1 and _ON_AMD:
        # There MKL gives a matrix times a vector to one thread. The threads share a batch of blocks.
        product = torch.bmm(weight.reshape(blocks, BLOCK, width), rows.T.expand(blocks, -1, -1))
        return product.view(*leading, outputs)
    if blocks and (4 if _ON_AMD else 1) < count <= VERY_FEW_ROWS:
        # MKL reads the weight again for each few rows. A block of it stays in the cache meanwhile.
        product = torch.bmm(rows.expand(blocks, -1, -1), weight.reshape(blocks, BLOCK, width).mT)
    else:
        # With the weight on the left, the threads share its rows.
        product = torch.mm(weight, rows.T)
    return product.transpose(0, 1).contiguous().view(*leading, outputs)


class Linear(nn.Linear):
    """A linear layer that multiplies through `project`.

    Attributes:
        stack_rows: After `stack_weights`, the rows of the matrix that its weight is a part of.
    """

    stack_rows = 0

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _has_few_rows(x):
            return functional.linear(x, weight, bias)
        if self._is_stacked(weight) and (products := _products.get(id(x))) is not None:
            if self._forward_pre_hooks:  # It may have changed x in place.
                products.clear()
            product = _from_stack(x, weight, self.stack_rows, products)
        elif weight.numel() >= SMALL:
            product = _for_few_rows(x, weight)
        else:
            return functional.linear(x, weight, bias)
        return product if bias is None else product + bias.to(product.dtype)

    def _is_stacked(self, weight: Tensor) -> bool:
        """A cast, a move, a copy or a new weight leaves the stack."""
        if not self.stack_rows or torch.compiler.is_compiling() or not weight.is_contiguous():
            return False
        return weight.untyped_storage().nbytes() == self.stack_rows * weight.shape[1] * weight.itemsize


def _from_stack(x: Tensor, weight: Tensor, rows: int, products: dict[int, Tensor]) -> Tensor:
    """The weight's columns of the product with its whole stack, which only the first layer computes."""
    (outputs, width), address = weight.shape, weight.untyped_storage().data_ptr()
    if address not in products:
        products[address] = project(x, weight.as_strided((rows, width), (width, 1), 0))
    return products[address].narrow_copy(-1, int(weight.storage_offset()) // width, outputs)


def stack_weights(layers: Iterable[Linear]) -> None:
    """Lay the weights of layers that read one input end to end. They stay the same parameters."""
    chosen = [one for one in layers if not one.stack_rows and one.out_features % BLOCK == 0]
    if len(chosen) > 1:
        stack = torch.cat([one.weight.detach() for one in chosen])
        for one, part in zip(chosen, stack.split([one.out_features for one in chosen]), strict=True):
            one.weight.data, one.stack_rows = part, len(stack)


def one_product(x: Tensor) -> AbstractContextManager[None]:
    """A scope in which stacked layers share their product with x. Neither x nor they may change in it."""
    return nullcontext() if torch.compiler.is_compiling() or not _has_few_rows(x) else _sharing(x)


@contextmanager
def _sharing(x: Tensor) -> Iterator[None]:
    _products[id(x)] = {}
    try:
        yield
    finally:
        _products.pop(id(x), None)


def speed_up_linears(module: nn.Module) -> None:
    """Turn each plain `nn.Linear` in an attention into a `Linear`, so that a plugin need not know of it."""
    for part in module.modules():
        if type(part) is nn.Linear:
            part.__class__ = Linear
