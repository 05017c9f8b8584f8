"""Quantization-aware training in PyTorch, with the names of NVIDIA's pytorch-quantization."""

from workbench.frontends.extras import require as _require

_require("torch", "workbench.qat.torch")

from workbench.qat.torch.modules import (  # noqa: E402
    QuantConv1d,
    QuantConv2d,
    QuantConv3d,
    QuantConvTranspose1d,
    QuantConvTranspose2d,
    QuantConvTranspose3d,
    QuantLinear,
)
from workbench.qat.torch.parameters import (  # noqa: E402
    freeze_parameters,
    group_parameters,
    match_parameters,
    quant_weight_inplace,
)
from workbench.qat.torch.quantizer import QuantDescriptor, TensorQuantizer, calibrating  # noqa: E402

__all__ = [
    "QuantConv1d", "QuantConv2d", "QuantConv3d", "QuantConvTranspose1d", "QuantConvTranspose2d", "QuantConvTranspose3d",
    "QuantDescriptor", "QuantLinear", "TensorQuantizer", "calibrating", "freeze_parameters", "group_parameters",
    "match_parameters", "quant_weight_inplace",
]  # fmt: skip
