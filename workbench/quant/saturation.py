"""The one way in which a saved model can be right here and wrong in the user's own ONNX Runtime session."""

from __future__ import annotations

from workbench.graph.model import Model
from workbench.quant.plan import Plan
from workbench.runtime.session import kernels_saturate

CAUSE = (
    "On x86 processors without VNNI, a default ONNX Runtime session overflows on int8 weights, and can lose all "
    'accuracy. There, call add_session_config_entry("session.x64quantprecision", "1") on its options, or store the '
    "same weights as uint8 with weights=wb.Scheme(signed=False)."
)


def exposed_layers(model: Model, plan: Plan) -> list[str]:
    """The layers whose kernels add two uint8 × int8 products in 16 bits. With 7-bit weights the sum fits."""
    exposed = []
    for name, decision in plan.decisions.items() if plan.target.backend == "onnxruntime" else ():
        inputs, weights = decision.site("input"), decision.site("weight")
        if inputs is None or weights is None or model.layers[name].kind not in ("Conv", "Dense"):
            continue
        if inputs.scheme.bits != 16 and weights.scheme.bits == 8 and weights.scheme.signed:
            exposed.append(name)
    return exposed


def local_warning(model: Model, plan: Plan) -> str | None:
    """What to say when the model is handed over on a processor that has the fault."""
    if exposed_layers(model, plan) and kernels_saturate():
        return f"This processor has no VNNI. {CAUSE} The workbench's own figures are measured with that option."
    return None
