import pytest
import torch
from torch.testing import assert_close

from decoder.linear import project


@pytest.mark.parametrize("rows", [0, 1, 2, 6, 7, 32, 33])
@pytest.mark.parametrize("outputs", [32, 50, 96])
@pytest.mark.parametrize("tokens", [1, 2])
@torch.no_grad()
def test_every_path_gives_the_product(rows, outputs, tokens):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 3, 8).double()[:, :tokens], torch.randn(100, 8).double()[:outputs]
    found = project(x, weight)
    assert_close(found, x @ weight.T)
    assert found.is_contiguous()
