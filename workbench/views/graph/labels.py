"""What a node says of its layer, and its colour when nothing else is asked for."""

from __future__ import annotations

from workbench.graph import nodes
from workbench.graph.layers import WEIGHTED_KINDS, Layer
from workbench.graph.model import Model
from workbench.views.graph import paint

ACTIVATIONS = (
    "Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu", "Mish",
)  # fmt: skip
_SHORT = {
    "DepthwiseConv": "Depthwise",
    "WholeAveragePool": "AveragePool",
    "BatchNormalization": "BatchNorm",
    "LayerNormalization": "LayerNorm",
    "QuantizeLinear": "Q",
    "DequantizeLinear": "DQ",
}
_FAMILIES = {
    "weights": (paint.BLUE, (*WEIGHTED_KINDS, "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Einsum", "Attention")),
    "activation": (paint.ORANGE, (*ACTIVATIONS, "Softmax", "LogSoftmax", "Erf")),
    "pool, norm": (paint.GREEN, ()),
    "arithmetic": (paint.SKY, ("Add", "Sub", "Mul", "Div", "Sum", "Pow", "Sqrt", "Exp", "Log", "Neg", "Min", "Max")),
    "Q/DQ": (paint.PINK, nodes.QDQ_OPS),
    "other": (paint.GREY, ()),
}
_FAMILY_OF = {kind: family for family, (_, kinds) in _FAMILIES.items() for kind in kinds}


def title(layer: Layer) -> str:
    """`Conv 3×3 /2`, `Dense 64→10`."""
    parts = [_SHORT.get(layer.kind, layer.kind)]
    weight = nodes.dims(layer.weight) or ()
    if layer.kind == "Dense" and len(weight) == 2 and None not in weight:
        parts.append(f"{weight[1 - layer.weight_axis]}→{weight[layer.weight_axis]}")
    elif "Conv" in layer.kind or "Pool" in layer.kind:
        parts.append("×".join(map(str, nodes.attribute(layer.node, "kernel_shape") or weight[2:])))
        strides = list(nodes.attribute(layer.node, "strides") or (1,))
        if max(strides) > 1 and layer.kind != "WholeAveragePool":
            parts.append("/" + "×".join(map(str, strides if len(set(strides)) > 1 else strides[:1])))
    return " ".join(filter(None, parts))


def by_family(model: Model) -> paint.Categories:
    def family(kind: str) -> str:
        pools = any(word in kind for word in ("Pool", "Normalization", "Reduce"))
        return _FAMILY_OF.get(kind, "pool, norm" if pools else "other")

    colours = {name: colour for name, (colour, _) in _FAMILIES.items()}
    return paint.Categories({name: family(layer.kind) for name, layer in model.layers.items()}, colours)
