"""attnlab's decoder as a model of lm-evaluation-harness. It poses each request as the harness's `hf` does."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, islice, pairwise
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from attention import require
from datamodules.corpus.held_out import lost_share
from datamodules.tokenizer.escaping import encode_continuation
from decoder.generation.scoring import Likelihood, batches_of, score
from studies.evaluation.harness.generation import Writer
from studies.evaluation.task import LoadedModel


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Every rank is given every request, and takes its share of the batches.

    Args:
        max_length: The most tokens that it reads at once. A longer context loses its start.

    Attributes:
        cut: For each task, the examples whose context did.
        lost: For each task of perplexity, the share of its text that the tokenizer loses.
    """

    def __init__(self, model: LoadedModel, max_length: int) -> None:
        super().__init__()
        self.loaded, self.max_length = model, max_length
        self.cut, self.lost = defaultdict[str, set[int]](set), dict[str, float]()
        self._too_long: list[bool] = []

    @property
    def eot_token_id(self) -> int:
        return self.loaded.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """Stands for an empty context."""
        tokenizer = self.loaded.tokenizer
        opens_with_eos = tokenizer.prefix_ids == (tokenizer.eos_id,)
        return tokenizer.eos_id if opens_with_eos or tokenizer.bos_id is None else tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """With the model's prefix, such as BOS, unless the text spells it out."""
        ids = self.loaded.tokenizer.encode(string)
        if add_special_tokens is False or ids[:1] == [self.prefix_token_id]:
            return ids
        return [*self.loaded.tokenizer.prefix_ids, *ids]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        for context, continuation in (request.args for request in requests):
            require(
                continuation, f"A choice or target is empty, after {context[-40:]!r}. Repair that example."
            )
        found = list(super().loglikelihood(requests, disable_tqdm=True))
        self._count_cut(requests)
        return found

    def _count_cut(self, requests: Sequence[Any]) -> None:
        for request in compress(requests, self._too_long):
            self.cut[request.task_name].add(request.doc_id)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Spaces at the end of a context move to the continuation, which may leave it empty."""
        before, after = super()._encode_pair(context, continuation)
        if not after:  # It has merged into the context's last token, and would get a probability of 1.
            after = encode_continuation(
                context[len(context.rstrip()) :] + continuation, self.loaded.tokenizer
            )
        return before or [self.prefix_token_id], after

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        for (context, continuation), _context, more in requests:
            require(more, f"The choice {continuation!r} after {context[-40:]!r} has no token to score.")
        self._too_long = [len(context) + len(more) > self.max_length + 1 for _, context, more in requests]
        found = self._score("log-likelihoods", [(context, more) for _, context, more in requests])
        return [(-one.nats, one.greedy) for one in found]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        tokenizer = self.loaded.tokenizer
        for task in {request.task_name for request in requests}:
            texts = [one.args[0] for one in requests if one.task_name == task and one.args[0].strip()]
            self.lost[task] = lost_share(texts, tokenizer, (np.array(tokenizer.encode(one)) for one in texts))
        windows = [self._windows(request.args[0]) for request in requests]
        found = iter(self._score("perplexities", [one for text in windows for one in text]))
        return [-sum(one.nats for one in islice(found, len(text))) for text in windows]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        """The harness's rolling windows. `hf` would also score a BOS that its tokenizer adds, as if text."""
        prefix = self.loaded.tokenizer.prefix_ids or [self.prefix_token_id]
        ids, size = [*prefix, *self.loaded.tokenizer.encode(text)], self.max_length
        cuts = [len(prefix), *range(size + 1, len(ids), size), len(ids)]
        return [(ids[max(end - size - 1, 0) : at], ids[at:end]) for at, end in pairwise(cuts) if at < end]

    def _score(self, task: str, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Likelihood]:
        continuations = [more for _, more in pairs]
        longest = max(map(len, continuations), default=0)
        require(
            longest <= self.max_length,
            f"A continuation of {longest:,} tokens does not fit {self.loaded.name}'s context of "
            f"{self.max_length:,}.",
        )
        prompts = [context[len(more) - self.max_length - 1 :] for context, more in pairs]
        return self.loaded.in_batches(
            task,
            batches_of(prompts, continuations, self.loaded.batch_tokens),
            lambda batch: score(
                self.loaded.decoder, [prompts[n] for n in batch], [continuations[n] for n in batch]
            ),
        )

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        texts: dict[int, str] = {}
        for indices in alike.values():
            contexts = [requests[index].args[0] for index in indices]
            texts |= zip(indices, self._generate(contexts, requests[indices[0]].args[1]), strict=True)
            self._count_cut([requests[index] for index in indices])
        return [texts[index] for index in range(len(requests))]

    def _generate(self, contexts: list[str], given: dict[str, Any]) -> list[str]:
        model, options = self.loaded, dict(normalize_gen_kwargs(given))
        end = model.tokenizer.decode([self.eot_token_id])
        stops, room = [stop for stop in (*options.pop("until"), end) if stop], options.pop("max_gen_toks")
        writer = Writer(model, stops, room, options)
        require(
            room < self.max_length,
            f"The task generates up to {room} tokens, and {model.name}'s context is {self.max_length}. "
            "Lower max_gen_toks in a copy of the task.",
        )
        whole = [self.tok_encode(text) or [self.prefix_token_id] for text in contexts]
        self._too_long = [len(ids) > self.max_length - room for ids in whole]
        prompts = [ids[room - self.max_length :] for ids in whole]

        def write(batch: Sequence[int]) -> list[str]:
            written = writer([prompts[index] for index in batch], seed=batch[0])
            texts = (model.tokenizer.backend.decode(ids, skip_special_tokens=True) for ids in written)
            return [postprocess_generated_text(text, stops, None) for text in texts]

        return model.in_batches(
            "generation", batches_of(prompts, [()] * len(prompts), model.batch_tokens), write
        )
