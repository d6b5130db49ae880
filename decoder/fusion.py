"""Has the compiler take one product for the projections that share an input, in any attention."""

import operator
from collections import defaultdict
from pathlib import Path

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn import functional

# A CPU gains nothing by it.
DEVICES = ("cuda",)
_HARMLESS = (functional.linear, getattr, "numel", "size")


class MergeProjections(CustomGraphPass):
    """The backward pass then also has one product for their input, and need not add up several."""

    def __call__(self, graph: fx.Graph) -> None:
        by_input = defaultdict(list)
        for node in graph.find_nodes(op="call_function", target=functional.linear):
            # Only a weight that is an input of the graph exists before the first of the products.
            if len(node.args) == 3 and node.args[2] is None and node.args[1].op == "placeholder":
                weight = node.args[1].meta["example_value"]
                if weight.device.type in DEVICES and weight.ndim == 2:
                    by_input[node.args[0], weight.dtype, node.meta["example_value"].dtype].append(node)
        for (x, *_), nodes in by_input.items():
            # Any other use of x might change it between two of the products.
            if len(nodes) > 1 and all(user.target in _HARMLESS for user in x.users):
                _merge(graph, x, nodes)

    def uuid(self) -> bytes:
        return Path(__file__).read_bytes()


def _merge(graph: fx.Graph, x: fx.Node, nodes: list[fx.Node]) -> None:
    sizes = [node.meta["example_value"].shape[-1] for node in nodes]
    with graph.inserting_before(nodes[0]):
        weight = graph.call_function(torch.cat, ([node.args[1] for node in nodes],))
        product = graph.call_function(functional.linear, (x, weight))
        # Autograd would refuse a change in place to the parts of an ordinary split.
        parts = graph.call_function(torch.unsafe_split_with_sizes, (product, sizes, -1))
        for number, node in enumerate(nodes):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (parts, number)))
    for node in nodes:
        graph.erase_node(node)
