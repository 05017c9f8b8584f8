"""Which of the author's layers each operator came from, read off the names of its tensors.

TensorFlow's converter names a tensor after every op that it fused into it: `model/relu/Relu;model/bn/FusedBatchNormV3;
model/conv/Conv2D`. Constants that it shares between layers bring in names from elsewhere in the network.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from workbench.frontends.tflite.flatbuffer import Operator

_WEIGHTED_OPS = {
    "CONV_2D": r"conv[12]d|convolution|separable_conv[12]d",
    "CONV_3D": r"conv3d|convolution",
    "DEPTHWISE_CONV_2D": r"depthwise|conv[12]d|convolution",
    "TRANSPOSE_CONV": r"conv\w*transpose|conv2dbackpropinput",
    "FULLY_CONNECTED": r"(batch)?matmul|einsum",
}
_ACTIVATION = r"relu|tanh|clip_by_value"
_NORM = r"fusedbatchnorm(v\d)?|batchnorm"
_SIGNS_OF_TENSORFLOW = re.compile(
    r".*/(BiasAdd|Conv2D|MatMul|Relu|convolution|depthwise|Reshape|AddV2|Mean)[_\d]*(;.*)?"
)
# Keras 3 opens each scope twice, so TensorFlow renames it: `conv` to `conv_1`, and `conv_1` to `conv_1_2`.
_KERAS_3_SUFFIX = re.compile(r"((?<=_1)_2|_1)$")
_OP_SCOPES = re.compile(
    r"Tensordot|BiasAdd|batchnorm|moments|einsum[_\d]*|resize|\w+Pool1d|(separable_)?(convolution|conv[12]d)|\w+Op"
)


@dataclass(frozen=True)
class Origin:
    """The paths of the layer, of the layer that its fused activation was, and of the batch norms folded into it."""

    layer: str
    activation: str
    absorbed: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Source:
    """One TensorFlow op: the scopes of the author's layer, and the rest of its name."""

    scopes: tuple[str, ...]
    op: str


def origins(operators: list[Operator]) -> dict[Operator, Origin]:
    written = [tensor.name for op in operators for tensor in (*op.outputs, *op.inputs)]
    if not any(map(_SIGNS_OF_TENSORFLOW.fullmatch, written)):
        names = {op: _first_name(op) or op.kind.lower() for op in operators}
        return {op: Origin(name, name) for op, name in names.items()}
    found = {op: _trace(op) for op in operators}
    paths = _author_paths({source.scopes for sources in found.values() for source in sources if source})
    result = {}
    for op, (layer, activation, *norms) in found.items():
        name = (layer and paths[layer.scopes]) or op.kind.lower()
        absorbed = tuple(dict.fromkeys(paths[norm.scopes] for norm in norms if norm))
        result[op] = Origin(name, (activation and paths[activation.scopes]) or name, absorbed)
    return result


def _first_name(op: Operator) -> str:
    return op.outputs[0].name if op.outputs else ""


def _sources(name: str) -> list[_Source]:
    found = []
    for parts in (fused.split("/") for fused in name.split(";") if "/" in fused):
        end = len(parts) - 1
        while end > 2 and _OP_SCOPES.fullmatch(parts[end - 1]):
            end -= 1
        found.append(_Source(tuple(parts[:end]), "/".join(parts[end:])))
    return found


def _matching(sources: list[_Source], pattern: str) -> list[_Source]:
    return [source for source in sources if re.fullmatch(rf"(.*/)?({pattern})[_\d]*", source.op, re.IGNORECASE)]


def _trace(op: Operator) -> list[_Source | None]:
    """The sources of the op itself, of its fused activation and of its batch norms."""
    own = _sources(_first_name(op))
    activations = _matching(own, _ACTIVATION) if op.option("fusedActivationFunction") else []
    if op.kind not in _WEIGHTED_OPS:
        # An output of the model has lost its name, and a constant operand may still have it.
        operands = [
            source for t in op.inputs if t.data is not None and len(t.readers) == 1 for source in _sources(t.name)
        ]
        candidates = [source for source in own if source not in activations] + own + operands
        return [next(iter(candidates), None), next(iter(activations), None)]
    pattern = _WEIGHTED_OPS[op.kind]
    weights = _sources(op.inputs[1].name) if len(op.inputs) > 1 else []
    constants = [source for tensor in op.inputs if tensor.data is not None for source in _sources(tensor.name)]
    products = _matching(own, pattern)
    candidates = [
        *(_matching(weights, pattern) if len(weights) == 1 and not products else []),
        *_matching(own, "BiasAdd"),
        *(products if op.kind == "DEPTHWISE_CONV_2D" else products[::-1]),
        *_matching(constants, pattern),
        *own,
        *constants,
    ]
    norms = [source for source in own if re.match(_NORM, source.op, re.IGNORECASE)]
    return [next(iter(candidates), None), next(iter(activations), None), *norms]


def _author_paths(paths: set[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Without the model's own scope and Keras 3's suffixes, joined with dots."""
    prefix = tuple(os.path.commonprefix([path[:-1] for path in paths if len(path) > 1]))
    short = {path: path[len(prefix) :] if path[: len(prefix)] == prefix else path for path in paths}
    plain = {path: tuple(_KERAS_3_SUFFIX.sub("", scope) for scope in scopes) for path, scopes in short.items()}
    renamed = [path for path in paths if len(path) > 1 and all(map(_KERAS_3_SUFFIX.search, path[:2]))]
    is_keras_3 = 2 * len(renamed) > len(paths) and len(set(plain.values())) == len(set(short.values()))
    return {path: ".".join(scopes) for path, scopes in (plain if is_keras_3 else short).items()}
