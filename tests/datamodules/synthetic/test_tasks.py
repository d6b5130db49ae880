"""Each task's targets, worked out again from its inputs."""

from pathlib import Path

import numpy as np
import pytest
import torch

from datamodules import IGNORE, S3, DataError, FuzzyRecall, MultiHop, Parity, SelectiveCopy
from datamodules.synthetic.groups import ORDERS
from lightning_modules import load_model
from tests.runs import summary


def parity(task, inputs):
    return [IGNORE, *(sum(inputs[1 : end + 1]) % 2 for end in range(1, len(inputs)))]


def s3(task, inputs):
    matrices, product, found = [np.eye(3)[list(order)] for order in ORDERS], np.eye(3), [IGNORE]
    for element in inputs[1:]:
        product = product @ matrices[element]
        found.append(next(n for n, one in enumerate(matrices) if (one == product).all()))
    return found


def selective_copy(task, inputs):
    return [IGNORE] * (len(inputs) - task.copied) + [token for token in inputs if token > 1]


def multi_hop(task, inputs):
    nodes, found = task.nodes, [IGNORE] * 2 * task.nodes
    links = dict(zip(inputs[: 2 * nodes : 2], inputs[1 : 2 * nodes : 2], strict=True))
    for query in inputs[2 * nodes :]:
        node = (query - 1) % nodes + 1
        for _ in range((query - 1) // nodes - 1):
            node = links[node] - nodes
        found.append(node + nodes)
    return found


def fuzzy_recall(task, inputs):
    """A target is given exactly where the pair so far has one continuation in the first half: a value."""
    middle, first_value = inputs.index(1), 2 + task.key_tokens
    starts = [
        n
        for n, token in enumerate(inputs)
        if 1 < token < first_value and (n == 0 or not 1 < inputs[n - 1] < first_value)
    ]
    found = [IGNORE] * (middle + 1)
    for end in range(middle + 2, len(inputs) + 1):
        begun = inputs[max(start for start in starts if start < end) : end]
        following = {
            inputs[n + len(begun)] for n in starts if n < middle and inputs[n : n + len(begun)] == begun
        }
        values = [token for token in following if token >= first_value]
        assert not values or len(following) == 1
        found.append(values[0] if values else IGNORE)
    return found


@pytest.mark.parametrize(
    ("task", "solver"),
    [
        (Parity(), parity),
        (S3(), s3),
        (SelectiveCopy(), selective_copy),
        (MultiHop(nodes=7, hops=3, context=40), multi_hop),
        (FuzzyRecall(), fuzzy_recall),
        (FuzzyRecall(2, 3, context=13), fuzzy_recall),
    ],
)
def test_the_targets_follow_from_the_inputs(task, solver):
    for seed in range(50):
        inputs, targets = (
            list(map(int, one)) for one in task.sample(np.random.default_rng(seed), task.context)
        )
        assert targets == solver(task, inputs)
        assert len(inputs) <= task.context
        assert max(inputs) < task.vocab_size > max(targets) >= 0


@pytest.mark.parametrize("name", ["parity", "s3", "fuzzy_recall", "selective_copy", "multi_hop"])
def test_each_config_trains(lightning, unrendered, name):
    short = ["--trainer.max_steps=1", "--data.validation_size=4", "--wandb=false", "--run_dir=out"]
    lightning("fit", f"--config=synthetic/{name}", *short)
    assert ("val_accuracy_beyond" in summary("out")) == (name in ("parity", "s3"))


def test_a_task_of_ones_own_is_scored_within_and_beyond_its_context(lightning, unrendered):
    Path("echo.py").write_text(
        "from datamodules import Synthetic\n\n"
        "class Echo(Synthetic):\n"
        "    vocab_size = 3\n\n"
        "    def sample(self, generator, length):\n"
        "        inputs = generator.integers(3, size=length)\n"
        "        return inputs, [0, *inputs[:-1]]\n"
    )
    flags = ["--config=synthetic/parity", "--data.class_path=echo.Echo", "--data.validation_size=50"]
    lightning("fit", *flags, "--trainer.max_steps=3", "--wandb=false", "--run_dir=out")
    from echo import Echo

    (decoder, _), right = load_model("out"), {16: [], 64: []}
    for row in (Echo(16, 64, validation_size=50)._validation()[n] for n in range(100)):
        predicted = decoder(torch.tensor(row[:1]))[0].argmax(dim=-1).numpy()
        right[row.shape[1]] += list((predicted == row[1])[16 * (row.shape[1] > 16) :])
    found = summary("out")
    assert (found["val_accuracy"], found["val_accuracy_beyond"]) == pytest.approx(
        tuple(map(np.mean, right.values()))
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Parity(16, beyond=16), "data.beyond"),
        (lambda: MultiHop(nodes=18), "data.nodes"),
        (lambda: SelectiveCopy(copied=17), "data.copied"),
        (lambda: type("Mine", (Parity,), {"vocab_size": 2})().fingerprint(), "ids below 2"),
    ],
)
def test_a_senseless_task_is_refused(make, cause):
    with pytest.raises(DataError, match=cause):
        make()
