"""lm-evaluation-harness's requests on SmolLM2-135M: attnlab's model beside the harness's own `hf`."""

import random
from functools import partial
from typing import Any

import numpy as np

from benchmarks.questions import TURNS
from benchmarks.turns import Machine, Ratio
from benchmarks.twins import SMOLLM
from datamodules import PopQA
from lightning_modules import load_model
from lightning_modules.hardware.matmul import matmul_library, using_library
from studies.evaluation.study import BATCH_TOKENS
from studies.evaluation.task import LoadedModel

QUESTIONS, CHOICES, DOCUMENTS, MAX_LENGTH = 96, 4, 8, 256
BATCH_SIZES = (4, 16, 64)


def harness_vs_hf(machine: Machine, source: str | None) -> Ratio:
    """The lower of the ratios on a multiple-choice task and on a perplexity task. The note has both."""
    from lm_eval.models.huggingface import HFLM

    from studies.evaluation.harness.model import HarnessModel

    decoder, tokenizer = load_model(SMOLLM, machine.device)
    loaded = LoadedModel(
        SMOLLM, decoder.to(machine.dtype), tokenizer, MAX_LENGTH, BATCH_TOKENS[machine.device.type]
    )
    ours = HarnessModel(loaded, MAX_LENGTH)
    theirs = HFLM(SMOLLM, device=str(machine.device), dtype=machine.dtype, max_length=MAX_LENGTH)
    found: dict[tuple[str, str], Any] = {}

    def attnlab(kind: str, requests: list[Any]) -> None:
        with using_library(matmul_library(machine.device)):  # As `evaluate` does.
            found["ours", kind] = getattr(ours, kind)(requests)

    def hf(kind: str, requests: list[Any], size: int) -> None:
        theirs.batch_size_per_gpu = size
        found["theirs", kind] = getattr(theirs, kind)(requests, disable_tqdm=True)

    ratios, notes = [], []
    tasks = _requests(source)
    for kind, requests in tasks.items():
        attnlab(kind, requests)
        size, best = machine.fastest({str(n): partial(hf, kind, requests, n) for n in BATCH_SIZES}, tries=1)
        ratios.append(
            machine.speedup(partial(attnlab, kind, requests), best, len(requests), "requests", TURNS)
        )
        error = np.abs(np.array(found["ours", kind]) - np.array(found["theirs", kind])).max()
        notes.append(
            f"{kind} {ratios[-1].median:.2f}, {ratios[-1].note}, hf's batch {size}, equal to {error:.0e}"
        )
    return Ratio(min(ratios, key=lambda ratio: ratio.median).values, "; ".join(notes))


def _requests(source: str | None) -> dict[str, list[Any]]:
    """From PopQA: each question with its answer and three others', and documents of questions and answers."""
    from lm_eval.api.instance import Instance

    examples, generator = PopQA(source, limit=QUESTIONS).examples(), random.Random(0)
    asked = [(f"Question: {one.question}\nAnswer:", f" {one.answers[0]}") for one in examples]
    choices = [
        (context, choice)
        for context, right in asked
        for choice in (right, *(wrong for _, wrong in generator.sample(asked, CHOICES - 1)))
    ]
    texts = [("\n\n".join(map("".join, generator.sample(asked, 6 + 4 * n))),) for n in range(DOCUMENTS)]
    kinds = {"loglikelihood": choices, "loglikelihood_rolling": texts}
    return {kind: [Instance(kind, {}, one, 0) for one in arguments] for kind, arguments in kinds.items()}
