"""Runs Triton's kernels on a CPU, in its interpreter. Call `interpret` before anything imports Triton."""

import os
import sys
from typing import Any

import numpy as np
import torch


def interpret() -> None:
    os.environ.update(TRITON_INTERPRET="1", XFORMERS_ENABLE_TRITON="1", FLA_CACHE_RESULTS="0")
    from triton.runtime import autotuner

    autotuner.Autotuner._bench = lambda *_, **__: [0.0] * 3  # The first configuration then wins.
    _compute_in_bf16()


def _compute_in_bf16() -> None:
    """The interpreter holds bf16 as uint16, and would add and multiply those integers without a word."""
    from triton import language
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(handle: Any) -> Any:
        if handle.dtype.scalar != language.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), language.float32)

    def rounded(values: Any) -> Any:
        bits = torch.tensor(np.asarray(values, np.float32)).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), language.bfloat16)

    original = dict(vars(InterpreterBuilder))

    def cast(builder: Any, source: Any, kind: Any) -> Any:
        narrows = kind.scalar == language.bfloat16
        return (
            rounded(widened(source).data)
            if narrows
            else original["cast_impl"](builder, widened(source), kind)
        )

    def binary(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        result = original["binary_op"](builder, widened(left), widened(right), operation)
        narrows = left.dtype.scalar == language.bfloat16 and result.data.dtype != bool
        return rounded(result.data) if narrows else result

    def dot(builder: Any, left: Any, right: Any, *others: Any) -> Any:
        return original["create_dot"](builder, widened(left), widened(right), *others)

    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot = (
        cast,
        binary,
        dot,
    )
    InterpreterBuilder.get_bf16 = lambda builder, value: rounded([value])


def prepare_fla() -> None:
    """Its kernels cast their loop variables, which are tensors only when they are compiled."""
    from triton import language

    from attention.kernels.fla import library

    class LoopIndex(int):
        def to(self, dtype: Any) -> Any:
            return language.full([], int(self), dtype)

    library()
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            vars(module)["range"] = lambda *bounds: map(LoopIndex, range(*bounds))
            if vars(module).get("gather") is language.gather:  # The interpreter replaces it only in Triton.
                vars(module)["gather"] = lambda *given, **named: language.gather(*given, **named)
