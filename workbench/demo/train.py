"""Train the demo model and pick its samples: `python -m workbench.demo.train`. Needs the `torch` extra.

The data is Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; © Zalando SE, MIT licence; see NOTICE).
"""

from __future__ import annotations

import io
from collections import OrderedDict

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch import nn

from workbench import demo, files
from workbench.demo import fashion_mnist

EPOCHS = 4
BATCH = 128


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Block(nn.Module):
    """A depthwise-separable convolution around which the input skips."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.relu1 = nn.ReLU()
        self.pointwise = nn.Conv2d(channels, channels, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.relu2 = nn.ReLU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.relu2(x + self.bn2(self.pointwise(self.relu1(self.bn1(self.depthwise(x))))))


def _conv(inputs: int, outputs: int, stride: int = 1, padding: int = 1) -> dict[str, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding, bias=False)
    return {"conv": conv, "bn": nn.BatchNorm2d(outputs), "relu": nn.ReLU()}


def network() -> nn.Module:
    return _named(
        stem=_named(**_conv(1, 16)),
        down=_named(pad=nn.ZeroPad2d((0, 1, 0, 1)), **_conv(16, 32, stride=2, padding=0)),
        block=Block(32),
        pool=nn.MaxPool2d(2),
        top=_named(**_conv(32, 64), pool=nn.AvgPool2d(3, 2)),
        head=_named(flatten=nn.Flatten(), fc1=nn.Linear(576, 96), relu=nn.ReLU(), fc2=nn.Linear(96, 10)),
    )


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    steps = len(images) // BATCH
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=EPOCHS * steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    model.eval()


def export(model: nn.Module) -> bytes:
    """The ONNX file, with its batch norms and its Pad left for the workbench's passes to fold."""
    raw = io.BytesIO()
    torch.onnx.export(
        model,
        (torch.zeros(1, 1, 28, 28),),
        raw,  # type: ignore[arg-type]
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        do_constant_folding=False,
        dynamo=False,
    )
    exported = ir.from_proto(onnx.load_from_string(raw.getvalue()))
    # The exporter spells the Pad's amounts as a dozen nodes.
    onnxscript.optimizer.fold_constants(exported, should_fold=lambda node: True)
    common.RemoveUnusedNodesPass()(exported)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(exported)
    common.ClearMetadataAndDocStringPass()(exported)
    return ir.to_proto(exported).SerializeToString()


def main() -> None:
    torch.manual_seed(0)
    images, labels = fashion_mnist.load("train")
    test_images, test_labels = fashion_mnist.load("test")
    model = network()
    train(model, torch.from_numpy(images), torch.from_numpy(labels))
    with torch.no_grad():
        answers = torch.cat([model(batch).argmax(1) for batch in torch.from_numpy(test_images).split(BATCH)])
    print(f"Accuracy on the {len(test_labels):,} test images: {np.mean(answers.numpy() == test_labels):.2%}")

    samples = io.BytesIO()
    np.savez_compressed(samples, calibration=images[:256], inputs=test_images[:1000], labels=test_labels[:1000])
    files.write_file(demo.MODEL, export(model))
    files.write_file(demo.SAMPLES, samples.getvalue())


if __name__ == "__main__":
    main()
