"""Convolutions and `Linear` with a quantizer on the input and one on the weights."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn

from workbench.qat.torch.quantizer import QuantDescriptor, TensorQuantizer


class QuantModule(nn.Module):
    """Takes its float class's arguments. By default: 8 bits, and a weight range for each output channel."""

    weight: torch.Tensor
    _channel_axis: ClassVar[int] = 0

    def __init__(
        self,
        *args: Any,
        quant_desc_input: QuantDescriptor | None = None,
        quant_desc_weight: QuantDescriptor | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.input_quantizer = TensorQuantizer(quant_desc_input)
        self.weight_quantizer = TensorQuantizer(quant_desc_weight or QuantDescriptor(axis=self._channel_axis))
        self.to(self.weight.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # A float model's checkpoint has no ranges, and loads all the same.
        for name in ("input_quantizer", "weight_quantizer"):
            state_dict.setdefault(f"{prefix}{name}._amax", getattr(self, name)._amax.detach().clone())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class QuantLinear(QuantModule, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(self.input_quantizer(input), self.weight_quantizer(self.weight), self.bias)


class _QuantConv(QuantModule):
    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        return self._conv_forward(self.input_quantizer(input), self.weight_quantizer(self.weight), self.bias)


class _QuantConvTranspose(QuantModule):
    _channel_axis = 1

    def forward(self: Any, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        rank = len(self.kernel_size)
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        operands = self.input_quantizer(input), self.weight_quantizer(self.weight), self.bias
        convolve = getattr(nn.functional, f"conv_transpose{rank}d")
        return convolve(*operands, self.stride, self.padding, extra, self.groups, self.dilation)


class QuantConv1d(_QuantConv, nn.Conv1d):
    pass


class QuantConv2d(_QuantConv, nn.Conv2d):
    pass


class QuantConv3d(_QuantConv, nn.Conv3d):
    pass


class QuantConvTranspose1d(_QuantConvTranspose, nn.ConvTranspose1d):
    pass


class QuantConvTranspose2d(_QuantConvTranspose, nn.ConvTranspose2d):
    pass


class QuantConvTranspose3d(_QuantConvTranspose, nn.ConvTranspose3d):
    pass
