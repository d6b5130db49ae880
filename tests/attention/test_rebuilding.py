import pytest
import torch

from attention import Recipe, decode_in_blocks
from attention.kernels import fused
from attention.variants.tpa import TensorProductAttention
from decoder import Architecture, Decoder, Shape
from decoder.check import check_attention
from decoder.check.harness import Conditions
from studies.bench import peak_bytes

REBUILT = ["eg_mla", "lrkv", {"name": "lrkv", "rope": "factored"}, "low_rank", "tpa"]


def decoder_of(attention, **options):
    return Decoder(
        Architecture(Recipe.parse(attention), 50, Shape(2, width=32, heads=4), init="fan_in", **options)
    ).eval()


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("attention", REBUILT, ids=str)
@torch.no_grad()
def test_steps_in_blocks_equal_the_full_pass(attention, window, monkeypatch):
    monkeypatch.setattr(fused, "CPU_BLOCK", 3)
    decoder, ids = decoder_of(attention, window=window).double(), torch.randint(50, (2, 16))
    # The second row's padding hides whole blocks.
    positions = (torch.arange(16) - torch.tensor([[0], [7]])).clamp(min=0)
    cache = decoder.new_cache(16)
    decoder(ids[:, :9], positions[:, :9], cache)
    steps = torch.cat([decoder(ids[:, n : n + 1], cache=cache) for n in range(9, 16)], dim=1)
    torch.testing.assert_close(steps, decoder(ids, positions)[:, 9:], rtol=0, atol=1e-12)


@torch.no_grad()
def test_a_step_needs_far_less_memory_than_the_whole_keys(monkeypatch):
    decoder, ids = decoder_of("eg_mla"), torch.randint(50, (1, 1024))
    cache = decoder.new_cache(1026)
    decoder.hidden(ids, cache=cache)
    peaks = []
    for block in (2048, 64):
        monkeypatch.setattr(fused, "CPU_BLOCK", block)
        peaks.append(peak_bytes(lambda: decoder.hidden(ids[:, :1], cache=cache), ids.device))
    assert peaks[1] < peaks[0] / 5


def test_check_finds_an_expand_that_cannot_be_cut():
    class Shifted(TensorProductAttention):
        def expand(self, memory, tokens):
            keys, values = super().expand(memory, tokens)
            return keys + tokens.shift(keys), values

    class Cut(Shifted):
        def decode(self, query, memory, tokens, kernel):
            return decode_in_blocks(query, memory, tokens, kernel, self.expand)

    def status(variant):
        report = check_attention(variant, conditions=Conditions(context=16))
        return next(result.status for result in report.results if result.name == "steps")

    assert (status(Shifted), status(Cut)) == ("passed", "failed")
