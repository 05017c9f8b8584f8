"""From a user's Keras model to its trainable copy, and back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from workbench.errors import ModelError
from workbench.frontends.keras.convert import Signature, convert_model, signature_of
from workbench.frontends.keras.flatten import functional
from workbench.frontends.keras.steps import Program, Slot, Step, stored
from workbench.graph.model import Model
from workbench.qat.job import Job, Restored
from workbench.qat.keras.model import QuantizedModel, built
from workbench.qat.keras.setup import Setup
from workbench.qat.wiring import Call, wire


def make_trainable(original: keras.Model, job: Job) -> QuantizedModel:
    signature = replace(signature_of(original, None, dict(job.feed)), specs=job.inputs)
    program = signature.program(original)
    wiring = wire(
        job.source, job.model, job.plan, _record(program, [job.feed[s.name] for s in signature.specs]), job.feed
    )
    names, ops = [layer.name for layer in original._flatten_layers()], [step.op for step in program.steps]
    modes = job.encodings is None, job.learn_ranges, job.freeze_batch_norm
    model = QuantizedModel(
        _copy(original, signature), Setup(signature, names, ops, wiring, job.recipe, job.plan.target, *modes)
    )
    for quantizer in model.quantizers:
        if encoding := (job.encodings or {}).get(quantizer.spec.sites[0]):
            quantizer.scale.assign(encoding.scale)
            quantizer.zero_point.assign(encoding.zero_point.astype(np.float32))
    return model


def restore_model(model: keras.Layer, name: str | None) -> Restored | None:
    if not isinstance(model, QuantizedModel):
        if any(isinstance(layer, QuantizedModel) for layer in model._flatten_layers()):
            raise ModelError(
                f"'{model.name}' holds a trained copy. Pass wb.load that copy itself. To ship the whole model, load "
                "it in float and train that."
            )
        return None
    setup, pinned = model.setup, {}
    twin = QuantizedModel(_copy(model.float_model, setup.signature), setup)
    for quantizer, other in zip(model.quantizers, twin.quantizers, strict=True):
        other.set_weights(quantizer.get_weights())
        if (encoding := quantizer.encoding()) is not None:
            pinned.update(dict.fromkeys(quantizer.spec.sites, encoding))
    twin.settle_weights()
    converted = convert_model(twin.float_model, setup.signature)
    return Restored(Model(converted.ir, name or converted.name), twin.float_model, setup.recipe, setup.target, pinned)


def _record(program: Program, inputs: list[np.ndarray]) -> dict[str, Call]:
    calls = {}

    def record(index: int, step: Step, operands: list[Any]) -> list[Any]:
        results = step(operands, False)
        held = frozenset(at for at, operand in enumerate(step.inputs) if not isinstance(operand, Slot | None))
        norm = (1, 2, 3, 4) if step.op == "BatchNormalization" else ()
        calls[str(index)] = Call(_real(operands), _real(results), held, norm, step.kernel)
        return results

    program.run([keras.ops.convert_to_tensor(array) for array in inputs], record)
    return calls


def _real(tensors: list[Any]) -> dict[int, np.ndarray]:
    arrays = {position: stored(tensor) for position, tensor in enumerate(tensors) if tensor is not None}
    return {position: array for position, array in arrays.items() if array.dtype.kind == "f"}


def _copy(model: keras.Model, signature: Signature) -> keras.Model:
    layers = model._flatten_layers()
    held = [type(layer) for layer in layers] + [value for layer in layers for value in vars(layer).values()]
    own = {each.__name__: each for each in held if _is_custom(each)}
    copies: dict[int, keras.Layer] = {}

    def copy(layer: keras.Layer) -> keras.Layer:
        if id(layer) not in copies:
            if functional(layer) is not None:
                copies[id(layer)] = keras.models.clone_model(layer, clone_function=copy)
            elif type(layer) is keras.layers.Lambda:  # its config would lose the function's globals
                options = layer._output_shape, layer._mask, layer.arguments
                copies[id(layer)] = keras.layers.Lambda(layer.function, *options, name=layer.name)
            else:
                copies[id(layer)] = type(layer).from_config(layer.get_config())
        return copies[id(layer)]

    try:
        with keras.saving.custom_object_scope(own):
            twin = built(copy(model), signature)
        for layer, other in zip(layers, twin._flatten_layers(), strict=True):
            other.trainable = layer.trainable
            for variable, target in zip(_own_weights(layer), _own_weights(other), strict=True):
                target.assign(variable)
                target.trainable = variable.trainable
            if isinstance(other, keras.layers.Normalization):
                other.finalize_state()
    except Exception as error:  # the user's own code
        raise ModelError(
            f"Can't copy '{model.name}' to train it: {str(error).strip()[:300]} Each custom layer needs a get_config "
            "that from_config can rebuild it from."
        ) from error
    return twin


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """In an order that does not depend on which of them are frozen."""
    return sorted(
        (*layer._trainable_variables, *layer._non_trainable_variables),
        key=lambda variable: variable.name.rstrip("_0123456789"),
    )


def _is_custom(value: Any) -> bool:
    """Whether this is a class or function that a config can name only if Keras is told of it."""
    return (
        callable(value)
        and hasattr(value, "__name__")
        and not hasattr(value, "__wrapped__")
        and not str(getattr(value, "__module__", "")).startswith("keras")
    )
