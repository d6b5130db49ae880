"""Asks xformers' real dispatcher for the operators of every input that the adapter passes.

It poses as a GPU of capability 9.0, and later 10.0, before xformers is imported, so it needs a process
of its own. Prints the operators found for each type as JSON, and raises where there is none.
"""

import json
from collections import defaultdict
from itertools import product
from types import SimpleNamespace

import torch

from attention.kernels.xformers.library import library
from tests.attention.kernels.scenarios import SCENARIOS
from tests.models import MECHANISMS, task_of


class OnGPU(torch.Tensor):
    @property
    def device(self):
        return torch.device("cuda", 0)


def main():
    torch.version.cuda = "12.8"
    gpu = SimpleNamespace(major=9, minor=0)
    torch.cuda.get_device_properties = lambda device=None: gpu
    torch.backends.cuda.is_flash_attention_available = lambda: True
    fmha = library()
    fmha.common._built_with_cuda = True
    found = defaultdict(set)

    def dispatch(query, key, value, attn_bias, scale):
        fmha.Inputs(query, key, value, attn_bias, scale=scale).validate_inputs()
        inputs = fmha.Inputs(*(t.as_subclass(OnGPU) for t in (query, key, value)), attn_bias, scale=scale)
        operators = [fmha.dispatch._dispatch_fw(inputs, query.requires_grad)]
        if query.requires_grad:
            operators.append(fmha.dispatch._dispatch_bw(inputs, operators[0].VARLEN_LSE_PACKED))
        found[str(query.dtype)] |= {operator.NAME.partition("@")[0] for operator in operators}
        return query + (key + value).mean(dim=1, keepdim=True)

    fmha.memory_efficient_attention = dispatch
    # The operator depends on the mask and the length, and on the head sizes that an attention passes.
    softmax = [variant for variant in MECHANISMS.values() if task_of(variant) == "softmax"]
    cases = [
        *product(["mha", "mqa"], SCENARIOS.values(), [(8, 1), (10, 1), (8, 7), (10, 498)]),
        *product(softmax, [SCENARIOS["documents"], SCENARIOS["cache"]], [(8, 7), (10, 7)]),
    ]
    for variant, scenario, (head_dim, length) in cases:
        decoder = scenario.decoder(variant, layers=1, width=8, ffn_width=8, head_dim=head_dim)
        for dtype in (torch.float32, torch.bfloat16):
            scenario.run(decoder.to(dtype), "xformers", length)
    # MLA decodes with heads of kv_rank + rope_dim. A newer GPU has no operator for any above 256.
    gpu.major = 10
    wide = ({"name": "mla", "kv_rank": 256, "rope_dim": 8}, {"name": "mla", "rope_dim": 256})
    for variant, scenario in product(wide, SCENARIOS.values()):
        decoder = scenario.decoder(variant, layers=1, width=8, ffn_width=8, head_dim=8)
        scenario.run(decoder.bfloat16(), "xformers")
    print(json.dumps({dtype: sorted(names) for dtype, names in found.items()}))


if __name__ == "__main__":
    main()
