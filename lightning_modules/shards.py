"""Lets one piece of code serve whole tensors and FSDP's sharded ones."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def local(t: Tensor) -> Tensor:
    """This rank's part, sharing its storage."""
    return t.to_local() if isinstance(t, DTensor) else t


def whole(t: Tensor) -> Tensor:
    """All of the tensor. Every rank must call this."""
    return t.full_tensor() if isinstance(t, DTensor) else t


def shard_like(t: Tensor, template: Tensor) -> Tensor:
    """Split a whole tensor, which every rank holds, as the template is split."""
    if not isinstance(template, DTensor) or isinstance(t, DTensor):
        return t
    return distribute_tensor(t, template.device_mesh, template.placements, src_data_rank=None)
