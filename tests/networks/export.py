"""Download a large corpus model and export it: `python -m tests.networks.export NAME FOLDER`.

`tests.corpus` runs this in a process of its own, so that the process being measured never loads torch.
"""

import sys
from pathlib import Path

import torch

from tests.networks.resnet import resnet18

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"


def _export(network, example, folder):
    torch.onnx.export(
        network.eval(),
        tuple(example.values()),
        folder / "model.onnx",
        input_names=list(example),
        output_names=["logits"],
        dynamic_axes={name: {0: "batch"} for name in [*example, "logits"]},
        opset_version=17,
        dynamo=False,
    )


def export_resnet18(folder):
    _export(resnet18(pretrained=True), {"input": torch.zeros(2, 3, 224, 224)}, folder)


def export_distilbert(folder):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    # Tracing a padded sentence keeps the masking, which the model skips when it sees a mask of all ones.
    tokens = tokenizer(["a", "b c"], padding="max_length", max_length=64, return_tensors="pt")
    network = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, attn_implementation="eager")
    _export(network, {name: tokens[name] for name in ("input_ids", "attention_mask")}, folder)


def export_vit(folder):
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained(VIT, attn_implementation="eager")
    _export(network, {"pixel_values": torch.zeros(2, 3, 224, 224)}, folder)


EXPORTS = {"resnet18": export_resnet18, "distilbert": export_distilbert, "vit": export_vit}

if __name__ == "__main__":
    with torch.no_grad():
        EXPORTS[sys.argv[1]](Path(sys.argv[2]))
