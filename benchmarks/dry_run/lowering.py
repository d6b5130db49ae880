"""The stage `lowering`: what Inductor writes for a training block of `scale/124m` on fake CUDA tensors."""

import os
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from triton.compiler import ASTSource

from attention.kernels import BACKENDS
from attention.kernels.kernel import PerTask
from attention.kernels.selection import AUTO
from benchmarks.dry_run.builds import summary_of
from benchmarks.dry_run.fake_gpu import H100
from benchmarks.gpu.models import DTYPE, Scale
from benchmarks.gpu.stage import Row, expect
from decoder import Decoder
from decoder.kernels import tasks_of
from studies.bench.workloads import packed_positions

# One attention for each kernel and each way of feeding it.
ATTENTIONS = ("mha", "mla", "alibi", "forgetting", "gated_deltanet", "dsa", "moba")


@dataclass(frozen=True)
class Graph:
    """`pointwise_bytes` are those that Inductor's own kernels read and write, apart from FlexAttention's."""

    code: str
    pointwise_bytes: int

    def calls(self, pattern: str) -> int:
        return len(re.findall(pattern, self.code[self.code.rindex("def call(") :]))


def rows() -> dict[str, Callable[[], Row]]:
    _let_inductor_see_a_gpu()
    found: dict[str, Callable[[], Row]] = {name: partial(_lowered, name) for name in ATTENTIONS}
    return found | {"mha, with a bf16 residual stream": partial(_lowered, "mha", narrow_residual=True)}


def _let_inductor_see_a_gpu() -> None:
    properties: Any = staticmethod(lambda *_: H100)
    interface: Any = CudaInterface
    interface.get_device_properties = interface.Worker.get_device_properties = properties
    interface.get_compute_capability, interface.current_device = (
        staticmethod(lambda *_: 90),
        staticmethod(int),
    )
    vars(torch.cuda.amp.common).update(amp_definitely_not_available=lambda: False)
    inductor, autograd = import_module("torch._inductor.config"), import_module("torch._functorch.config")
    # These would run something on the device, or load the code from an earlier time.
    for switch in ("joint_graph_constant_folding", "shape_padding", "fx_graph_cache"):
        setattr(inductor, switch, False)
    inductor.triton.autotune_at_compile_time = autograd.enable_autograd_cache = False  # type: ignore[attr-defined]
    autograd.force_non_lazy_backward_lowering = True  # type: ignore[attr-defined]


def _lowered(attention: str, narrow_residual: bool = False) -> Row:
    scale, graphs = Scale.on(torch.device("cuda")), list[Graph]()
    architecture = replace(scale, shape=replace(scale.shape, layers=1)).architecture(attention)
    with torch.device("meta"):
        decoder = Decoder(architecture)
    (task,) = tasks_of(architecture)
    decoder.backend = PerTask({task: BACKENDS[AUTO[task][0]], "forgetting": BACKENDS["fla"]})
    decoder.narrow_residual, positions = narrow_residual, packed_positions(scale.rows, scale.context)
    torch.compiler.reset()
    with (
        FakeTensorMode(allow_non_fake_inputs=True) as fake,
        patch.object(GraphLowering, "compile_to_module", lambda graph: _write(graph, graphs)),
    ):
        for module in decoder.modules():
            for name, t in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(torch.empty(t.shape, device="cuda")))
        decoder.compile_parts(fullgraph=True)
        with torch.autocast("cuda", DTYPE):
            decoder.hidden(
                torch.zeros(positions.shape, dtype=torch.long, device="cuda"), fake.from_tensor(positions)
            )
    expect(len(graphs) == 2, f"It has {len(graphs)} graphs, and not one for each direction.")
    products = sum(one.calls(r"extern_kernels\.") for one in graphs)
    # Forward, and two for the gradients: of q, k and v, the output, the gate with up, and down.
    expect(attention != "mha" or products == 3 * 4, f"It has {products} products, so some were not merged.")
    return summary_of({name: size for one in graphs for name, size in _build(one.code).items()}) | {
        "graphs": len(graphs),
        "launches": sum(one.calls(r"\.run\(") for one in graphs),
        "products": products,
        "pointwise_bytes": sum(one.pointwise_bytes for one in graphs),
    }


def _write(lowering: Any, graphs: list[Graph]) -> Any:
    """Keep the code, and return a module whose call gives empty tensors of the right shapes."""
    code = lowering.codegen()[0].value
    # Inductor counts in words of four bytes.
    own = sum(
        4 * words for node, words in lowering.count_bytes()[1] if not (node.is_extern() or node.is_template())
    )
    graphs.append(Graph(code, own))
    outputs = [
        getattr(node, "meta", {"val": node})["val"] for node in lowering.module.graph.output_node().args[0]
    ]

    def empty(like: Any) -> Any:
        if not torch.is_tensor(like):
            return like
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    lowering.cache_key, lowering.cache_path, lowering.cache_linemap = "dry", os.devnull, []
    return SimpleNamespace(call=lambda _: list(map(empty, outputs)), key="dry", __file__=os.devnull)


def _build(code: str) -> dict[str, int]:
    """The shared memory of each kernel in Inductor's code."""
    found = {}
    for name, source in re.findall(
        r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", code, re.DOTALL
    ):
        with TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.py")).write_text(source)  # Triton reads a kernel from its file.
            with (
                patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
                patch("torch._inductor.runtime.triton_heuristics.cached_autotune", _first_configuration),
            ):
                function, meta, configuration = runpy.run_path(str(path))[name]
            constants = meta["constants"] | {
                k: v for k, v in configuration.kwargs.items() if k in meta["signature"]
            }
            options = {"num_warps": configuration.num_warps, "num_stages": configuration.num_stages}
            kernel = triton.compile(
                ASTSource(function, meta["signature"], constants, meta["configs"][0]), options=options
            )
        found[name] = kernel.metadata.shared
    return found


def _first_configuration(size_hints: Any, configs: list[Any], triton_meta: Any, *_: Any, **__: Any) -> Any:
    return lambda function: (function, triton_meta, configs[0])
