"""Made-up inputs, for checking a rewrite when there is no data."""

from __future__ import annotations

import numpy as np

from workbench.data.checks import InputSpec
from workbench.graph.model import Model


def random_feed(model: Model, seed: int = 0, size: int = 32) -> dict[str, np.ndarray]:
    """One feed. A dynamic axis 0 gets size 1, and any other dynamic axis `size`.

    Integers are 0 or 1, which are valid both as indices and as masks.
    """
    rng = np.random.default_rng(seed)
    feed = {}
    for spec in map(InputSpec.of, model.inputs):
        shape = [(size if axis else 1) if dim is None else dim for axis, dim in enumerate(spec.dims or ())]
        values = rng.integers(0, 2, shape) if spec.dtype.kind in "biu" else rng.standard_normal(shape)
        feed[spec.name] = np.asarray(values).astype(spec.dtype)
    return feed
