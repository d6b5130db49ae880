"""Muon's work among eight ranks that only pretend to communicate. `test_ranks.py` has real ones."""

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from decoder import Decoder
from lightning_modules.distributed.sharding import ShardedDecoder
from lightning_modules.optim import optimizer
from tests.models import tiny_architecture


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_each_matrix_has_one_owner_and_no_rank_has_more_than_a_fifth(sharded, monkeypatch):
    architecture, work = tiny_architecture("lrkv", layers=12), []

    def counted(matrices):
        work[-1] += matrices.numel() * min(matrices.shape[-2:])
        return matrices

    def step(decoder, ranks):
        work.append(0)
        for p in decoder.parameters():
            p.grad = torch.ones_like(p)
        optimizer.MuonAdamW(decoder, optimizer.OptimizerSettings(), ranks=ranks).step()

    monkeypatch.setattr(optimizer, "orthogonalize", counted)
    step(Decoder(architecture), 1)
    for rank in range(8):
        distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
        try:
            mesh = init_device_mesh("cpu", (8,))
            step(ShardedDecoder(architecture, 0, mesh, False) if sharded else Decoder(architecture), 8)
        finally:
            distributed.destroy_process_group()
    whole, *shares = work
    assert sum(shares) == whole
    assert max(shares) <= whole / 5
