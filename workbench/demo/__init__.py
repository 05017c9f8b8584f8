"""The embedded model: a small Fashion-MNIST classifier and its samples. NOTICE credits the data."""

from pathlib import Path

MODEL = Path(__file__).with_name("fashion.onnx")
"""Takes `image`, float32 [N, 1, 28, 28] from 0 to 1, and gives 10 `logits`. Made by `train.py`."""

SAMPLES = Path(__file__).with_name("samples.npz")
"""`calibration` from the training split; `inputs` and their `labels` from the test split."""
