import random

import pytest
import torch

from decoder.generation.scoring import batches_of, score
from tests.models import HYBRID, VOCABULARY, tiny_decoder


def alone(decoder, prompt, more):
    logits = decoder(torch.tensor([prompt + more]))[0, len(prompt) - 1 : -1]
    losses = -logits.log_softmax(-1)[range(len(more)), more]
    return float(losses.sum()), logits.argmax(-1).tolist() == more


@torch.no_grad()
@pytest.mark.parametrize("choices", [1, 4])
@pytest.mark.parametrize("longest", [1, 6])
@pytest.mark.parametrize("variant", ["gqa", "forgetting", HYBRID], ids=str)
def test_a_continuation_scores_as_it_does_alone(variant, choices, longest):
    decoder, generator = tiny_decoder(variant, layers=4).double(), random.Random(choices)

    def ids(least, most):
        return generator.choices(range(VOCABULARY), k=generator.randint(least, most))

    pairs = [(prompt, ids(0, longest)) for prompt in [ids(1, 20) for _ in range(5)] for _ in range(choices)]
    pairs.append((pairs[0][0], [int(decoder(torch.tensor([pairs[0][0]]))[0, -1].argmax())]))
    found = score(decoder, *zip(*pairs, strict=True))
    nats, greedy = zip(*(alone(decoder, *pair) for pair in pairs), strict=True)
    assert [one.nats for one in found] == pytest.approx(nats, abs=1e-9)
    assert tuple(one.greedy for one in found) == greedy


def test_batches_hold_every_request_once_within_the_budget():
    generator = random.Random(0)
    for _ in range(100):
        prompts, more = ([[0] * generator.randint(1, 30) for _ in range(20)] for _ in range(2))
        batches = list(batches_of(prompts, more, budget := generator.randint(1, 200)))
        assert sorted(index for batch in batches for index in batch) == list(range(20))
        for batch in batches:
            assert len(batch) == 1 or len(batch) * max(len(prompts[n] + more[n]) for n in batch) <= budget


def test_short_rows_share_a_batch_and_equal_prompts_stay_together():
    prompts, more = [[0], [5], [0], [0], [7], [9]], [[1] * length for length in (2, 9, 9, 3, 9, 9)]
    assert list(batches_of(prompts, more, 20)) == [[1, 4], [5, 2], [3, 0]]
