"""Keras model → `Program`: nested models and custom blocks are opened, and known layers are lowered to steps."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import tree

from workbench.frontends.keras.lowering import Lowering, lower
from workbench.frontends.keras.steps import Program, Slot, Step
from workbench.graph.nodes import NameBook


def flatten(model: keras.Layer, inputs: Any) -> Program:
    """The steps of `model(inputs)`, where `inputs` is a structure of slots."""
    steps: list[Step] = []
    with _graph_untouched(model):
        outputs = _call(steps, "", model, (inputs,), {})
    return Program(tuple(tree.flatten(inputs)), tuple(steps), outputs)


def functional(model: Any) -> keras.Function | None:
    """The graph of a Functional model, or of a built Sequential one."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    is_plain = type(model).call in (keras.Sequential.call, keras.src.models.Functional.call)
    return graph if is_plain and isinstance(graph, keras.Function) else None


def _call(steps: list[Step], path: str, operation: Any, args: tuple, kwargs: dict[str, Any], result: Any = None) -> Any:
    """Append the steps of one call, and return its outputs. `result` is Keras's symbolic result, if it is known."""
    slots = [leaf for leaf in tree.flatten((args, kwargs)) if isinstance(leaf, Slot)]
    if (graph := functional(operation)) is not None:
        return _open(steps, path, graph, tree.flatten(args[0] if args else kwargs["inputs"]))
    if (graph := _symbolic(operation, args, kwargs)) is not None:
        return _open(steps, path, graph, slots)
    if result is None:
        symbolic_args, symbolic_kwargs = _with((args, kwargs), map(_symbol, slots))
        result = operation.compute_output_spec(*symbolic_args, **symbolic_kwargs)
    outputs = tree.map_structure(lambda each: None if each is None else Slot.like(each), result)
    if isinstance(outputs, Slot):
        lowering = Lowering(path, operation, outputs)
        if (output := lower(lowering, args, kwargs)) is not None:
            steps += lowering.steps
            return output

    def run(*tensors: Any, training: bool | None) -> Any:
        real_args, real_kwargs = _with((args, kwargs), iter(tensors))
        if training is not None and getattr(operation, "_call_has_training_arg", False):
            real_kwargs = {**real_kwargs, "training": training}
        return operation(*real_args, **real_kwargs)

    flat = tuple(slot for slot in tree.flatten(outputs) if slot is not None)
    steps.append(Step(None, path, run, tuple(slots), flat, trains=True, layer=operation))
    return outputs


def _open(steps: list[Step], path: str, graph: keras.Function, inputs: Sequence[Slot]) -> Any:
    slots = {id(tensor): slot for tensor, slot in zip(graph.inputs, inputs, strict=True)}
    # Keras numbers bare ops per process (`add_7`), so their names are made here, to be the same in every run.
    book = NameBook(operation.name for operation in graph.operations if isinstance(operation, keras.Layer))
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if node.is_input or not node.operation:
                continue
            operation = node.operation
            name = operation.name if isinstance(operation, keras.Layer) else book.claim(type(operation).__name__)
            args, kwargs = node.arguments.fill_in(slots)
            result = node.outputs[0] if len(node.outputs) == 1 else node.outputs
            outputs = _call(steps, f"{path}.{name}" if path else name, operation, tuple(args), dict(kwargs), result)
            flat = [slot for slot in tree.flatten(outputs) if slot is not None]
            slots.update(zip(map(id, node.outputs), flat, strict=True))
    return tree.pack_sequence_as(graph._outputs_struct, [slots[id(tensor)] for tensor in graph.outputs])


def _symbolic(layer: Any, args: tuple, kwargs: dict[str, Any]) -> keras.Function | None:
    """The graph of a custom layer or model, if its `call` is made of layers and `keras.ops` alone."""
    if not isinstance(layer, keras.Layer) or type(layer).call.__module__.startswith("keras."):
        return None
    if "training" in inspect.signature(layer.call).parameters:
        if not layer._layers:
            return None  # it does something of its own in training, which a graph would lose
        kwargs = {**kwargs, "training": None}
    inputs = [_symbol(leaf) for leaf in tree.flatten((args, kwargs)) if isinstance(leaf, Slot)]
    symbolic_args, symbolic_kwargs = _with((args, kwargs), iter(inputs))
    try:
        graph = keras.Function(inputs, layer.call(*symbolic_args, **symbolic_kwargs))
    except Exception:  # any use of TensorFlow itself raises, each in its own way
        return None
    # A weight that is no operand was computed with on the spot, so the graph holds only its present value.
    calls = [node.arguments for nodes in graph._nodes_by_depth.values() for node in nodes if node.arguments]
    operands = {id(leaf) for call in calls for leaf in tree.flatten((call.args, call.kwargs))}
    return graph if all(id(weight) in operands for weight in layer._trainable_variables) else None


def _symbol(slot: Slot) -> keras.KerasTensor:
    return keras.Input(batch_shape=slot.shape, dtype=slot.dtype, name="symbol")


def _with(structure: Any, tensors: Iterator[Any]) -> Any:
    """`structure` with its slots replaced, in order."""
    return tree.pack_sequence_as(
        structure, [next(tensors) if isinstance(leaf, Slot) else leaf for leaf in tree.flatten(structure)]
    )


@contextlib.contextmanager
def _graph_untouched(model: keras.Layer) -> Iterator[None]:
    """Forget the symbolic calls of this block, which Keras records on the user's layers."""
    records = [nodes for layer in model._flatten_layers() for nodes in (layer._inbound_nodes, layer._outbound_nodes)]
    lengths = [len(nodes) for nodes in records]
    try:
        yield
    finally:
        for nodes, length in zip(records, lengths, strict=True):
            del nodes[length:]
