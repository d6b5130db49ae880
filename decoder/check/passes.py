"""Checks that compare two ways of computing the logits. Each returns its error, or raises a `Violation`."""

from dataclasses import replace

import torch
from torch import Tensor

from attention import Attention, Context, Memory
from attention.base import kernel_of
from decoder import Decoder, describe
from decoder.check.harness import (
    DOCUMENTS,
    LENGTH,
    PROMPT_THEN_STEPS,
    ROWS,
    Harness,
    NotApplicable,
    Violation,
    difference,
    in_chunks,
    positions_of,
    random_ids,
    repeatable_states,
)
from decoder.generation.stepping import decode_step


def runs(harness: Harness) -> None:
    decoder = harness.decoder()
    for attention in decoder.attentions:
        attention.register_forward_pre_hook(_require_one_entry_per_token)
    if not decoder(random_ids()).isfinite().all():
        raise Violation("The logits hold NaN or infinity.")
    describe(harness.architecture, LENGTH)


def repeatable(harness: Harness) -> float:
    decoder, ids = harness.decoder(), random_ids(shape=(1, harness.brief_context))
    return difference(decoder(ids), decoder(ids))


def causal(harness: Harness) -> float:
    """This also runs in training mode, where a batch norm would leak later tokens into the loss."""
    decoder, ids, other = harness.decoder(), random_ids(), random_ids(seed=1)

    def logits(ids: Tensor) -> Tensor:
        return decoder.logits(repeatable_states(decoder, ids))

    errors = []
    for training in (False, True):
        decoder.train(training)
        expected = logits(ids)
        for kept in (1, LENGTH // 2, LENGTH - 1):
            edited = torch.cat([ids[:, :kept], other[:, kept:]], dim=1)
            errors.append(difference(logits(edited)[:, :kept], expected[:, :kept]))
    return max(errors)


def decode(harness: Harness) -> float:
    errors = [0.0]

    def compare(
        layer: Attention, inputs: tuple[Tensor, Context, None], result: tuple[Tensor, Memory]
    ) -> None:
        (x, context, _), memory = inputs, result[1]
        query = layer.query(x, context.tokens)
        kernel = kernel_of(layer, x, query, memory, replace(context, dense=True))
        for count in (1, 4):
            given = query[:, -count:], memory, context.tokens, kernel
            errors.append(difference(layer.decode(*given), layer.attend(*given)))

    decoder = _with_softmax(harness)
    for attention in decoder.attentions:
        if type(attention).decode is not Attention.decode:
            attention.register_forward_hook(compare)
    decoder(random_ids(shape=(ROWS, harness.brief_context)))
    return max(errors)


def steps(harness: Harness) -> float:
    return cache_error(harness.decoder(), (1,) * LENGTH)


def chunks(harness: Harness) -> float:
    return cache_error(harness.decoder(), (6, 2, 5))


def window(harness: Harness) -> float:
    _with_softmax(harness)
    return cache_error(_in_order(harness.decoder(window=5)))


def any_order(harness: Harness) -> float:
    """Decode from a ring that has wrapped around, and from a cache that is half empty."""
    errors, ids = [], random_ids()
    for size in (None, 5) if harness.decoder().softmax_layers else ():
        decoder = harness.decoder(window=size)
        if not decoder.keys_in_any_order:
            break
        decoder(ids[:, :3], cache=(cache := decoder.new_cache(2 * LENGTH)))
        found = [decode_step(decoder, column, cache, cache.capacity) for column in ids[:, 3:].T]
        expected = in_chunks(_in_order(decoder), ids, (3, *[1] * len(found)))[:, 3:]
        errors.append(difference(decoder.logits(torch.stack(found, dim=1)), expected))
    if not errors:
        raise NotApplicable("it does not set `keys_in_any_order`")
    return max(errors)


def state(harness: Harness) -> float:
    """State kept on the module makes the cache look small. Running a second sequence exposes it."""
    decoder, ids = harness.decoder(), random_ids()

    def last_logits(interrupted: bool) -> Tensor:
        cache = decoder.new_cache(LENGTH)
        decoder(ids[:, :-1], cache=cache)
        if interrupted:
            decoder(random_ids(seed=1)[:, :-1], cache=decoder.new_cache(LENGTH))
        return decoder.forward(ids[:, -1:], cache=cache)

    return difference(last_logits(interrupted=True), last_logits(interrupted=False))


def packed(harness: Harness) -> float:
    decoder, ids = harness.decoder(), random_ids()
    alone = [
        torch.cat([decoder(document[None])[0] for document in row.split(lengths)])
        for row, lengths in zip(ids, DOCUMENTS, strict=True)
    ]
    return difference(decoder(ids, positions_of(DOCUMENTS)), torch.stack(alone))


def padded(harness: Harness) -> float:
    """Prefill and decode a left-padded batch, as generation does, and compare each row with itself alone."""
    decoder, ids = harness.decoder(), random_ids()
    paddings, (prompt, *rest) = (4, 0, 7), PROMPT_THEN_STEPS
    positions = positions_of([[1] * padding + [LENGTH - padding] for padding in paddings])
    batched, errors = in_chunks(decoder, ids, positions=positions), []
    for row, padding in enumerate(paddings):
        (alone,) = in_chunks(decoder, ids[None, row, padding:], (prompt - padding, *rest))
        errors.append(difference(batched[row, padding:], alone))
    return max(errors)


def cache_error(decoder: Decoder, sizes: tuple[int, ...] = PROMPT_THEN_STEPS) -> float:
    return difference(in_chunks(decoder, random_ids(), sizes), decoder(random_ids()))


def _in_order(decoder: Decoder) -> Decoder:
    """So that only `any_order` fails for a false claim of that."""
    for attention in decoder.attentions:
        attention.keys_in_any_order = False
    return decoder


def _with_softmax(harness: Harness) -> Decoder:
    decoder = harness.decoder()
    if not decoder.softmax_layers:
        raise NotApplicable("it is recurrent")
    return decoder


def _require_one_entry_per_token(layer: Attention, inputs: tuple[Tensor, Context, None]) -> None:
    x, context, _ = inputs
    memory = layer.memory(x, context.tokens)
    if not isinstance(memory, dict) or not memory:
        raise Violation(
            f"`memory` must return a dict of one or more tensors, not this {type(memory).__name__}."
        )
    for name, entry in memory.items():
        if not isinstance(entry, Tensor) or entry.shape[:2] != (ROWS, LENGTH):
            found = list(entry.shape) if isinstance(entry, Tensor) else type(entry).__name__
            raise Violation(f"memory[{name!r}] is {found}, and should be [B={ROWS}, T={LENGTH}, ...].")
