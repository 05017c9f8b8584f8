"""The largest model that is accepted. Each check comes before the work that it guards."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from workbench.errors import ModelError

MOST_NODES = 250_000
DEEPEST_NESTING = 24
LARGEST_FILE = 2**31 - 1


def check_file_size(size: int, what: str) -> None:
    if size > LARGEST_FILE:
        raise ModelError(
            f"{what} has {size / 2**30:.1f} GiB, and an ONNX file can't pass 2 GiB. Save the model with external "
            "data (onnx.save(..., save_as_external_data=True)), and load the small file that holds the graph."
        )


def too_deep(what: str) -> ModelError:
    return ModelError(
        f"{what} nests subgraphs or functions more than {DEEPEST_NESTING} deep, which is the limit, or has a "
        "function that calls itself. Flatten its control flow."
    )


def check_graph_size(proto: onnx.ModelProto, what: str) -> None:
    """Count the nodes as they will be once every local function is inlined, without inlining any."""
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    counted: dict[tuple[str, str, str, int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise too_deep(what)
        total = 0
        for node in nodes:
            if (called := (node.domain, node.op_type, node.overload)) in functions:
                if (*called, depth) not in counted:
                    counted[*called, depth] = count(functions[called].node, depth + 1)
                total += counted[*called, depth]
            total += 1 + sum(count(each.g.node, depth + 1) for each in node.attribute if each.HasField("g"))
            if total > MOST_NODES:
                raise ModelError(
                    f"{what} has more than {MOST_NODES:,} nodes, which is the limit. Export loops as Loop, not "
                    "unrolled, or quantize the model in parts."
                )
        return total

    count(proto.graph.node, 0)
