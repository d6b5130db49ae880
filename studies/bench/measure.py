"""One turn of one model: its training step, and its prefill and decoding at a context."""

from statistics import median
from typing import Any

import torch

from attention.kernels import BACKENDS
from datamodules.batching import Layout
from decoder import Decoder
from lightning_modules.decoder_module import DecoderModule
from studies.bench.instruments import peak_bytes, seconds
from studies.bench.workloads import Decoding, TrainingStep, random_ids

DECODING_STEPS = 4
Row = dict[str, Any]


def build(module: DecoderModule, device: torch.device) -> Decoder:
    decoder = Decoder(module.architecture).to(device)
    decoder.backend = BACKENDS[module.kernel_choice.name]
    return decoder


def training(
    module: DecoderModule, layout: Layout, device: torch.device, dtype: torch.dtype, memory: bool
) -> Row:
    """One device's share of an optimizer step, after one to warm up."""
    decoder, context = build(module, device), module.data.context
    decoder.activation_checkpointing = module.activation_checkpointing
    if module.compile_blocks:
        torch.compiler.reset()  # Or the variants together would reach the limit of recompilations.
        for block in decoder.blocks:
            block.compile()
    rows, parts = layout.micro_batch, layout.accumulation
    step = TrainingStep(decoder, module.optimizer_settings, rows, context, dtype, module.document_mask)

    def one_step() -> float:
        """Every micro-batch after the first is like the second, which finds gradients in place."""
        first = seconds(step.accumulate, device)
        later = seconds(step.accumulate, device) * (parts - 1) if parts > 1 else 0.0
        return first + later + seconds(step.update, device)

    one_step()
    row: Row = {"dtype": str(dtype).removeprefix("torch."), "batch": rows, "accumulation": parts}
    row |= {"context": context, "tokens_per_second": parts * rows * context / one_step()}
    if memory:
        states = (t for state in step.optimizer.state.values() for t in state.values())
        kept = sum(t.nbytes for t in (*decoder.parameters(), *states))
        row["peak_bytes"] = kept + peak_bytes(one_step, device)
    return row


def decoding(decoder: Decoder, rows: int, context: int, memory: bool) -> Row:
    device = decoder.head_weight.device
    ids = random_ids(decoder.architecture.vocab_size, rows, context, device)
    run = Decoding(decoder, ids, DECODING_STEPS + 2)
    run.prefill()
    prefill = seconds(run.prefill, device)
    run.step()
    step = median(seconds(run.step, device) for _ in range(DECODING_STEPS))
    row: Row = {
        "context": context,
        "prefill_tokens_per_second": ids.numel() / prefill,
        "decode_tokens_per_second": rows / step,
        "cache_bytes": run.cache.nbytes,
    }
    if memory:
        row["decode_peak_bytes"] = run.cache.nbytes + peak_bytes(run.step, device)
    return row
