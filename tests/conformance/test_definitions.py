"""Our own references, against torch."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from workbench.conformance.definitions import DEFINITIONS

torch = pytest.importorskip("torch")
F = torch.nn.functional
RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (2, 4, 7, 8))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 4), pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(0, 2), st.sampled_from([1, 2, 4]))
def test_transposed_convolution(kernel, stride, dilation, pads, extra, groups):
    extra = tuple(np.mod(extra, stride).tolist())
    weights, bias = RNG.uniform(-1, 1, (4, 3, *kernel)), RNG.uniform(-1, 1, 3 * groups)
    attributes = {"strides": stride, "dilations": dilation, "pads": pads * 2, "output_padding": extra, "group": groups}
    wanted = F.conv_transpose2d(*map(torch.tensor, (X, weights, bias)), stride, pads, extra, groups, dilation)
    np.testing.assert_allclose(DEFINITIONS["ConvTranspose"](attributes, X, weights, bias), wanted.numpy(), atol=1e-12)


@given(pairs(1, 4), pairs(1, 4), pairs(1, 2), pairs(0, 2), st.booleans(), st.booleans())
def test_pools(kernel, stride, dilation, pads, ceil, zeros):
    assume(all(2 * pad <= size for pad, size in zip(pads, kernel, strict=True)))
    attributes, x = {"kernel_shape": kernel, "strides": stride, "pads": pads * 2, "ceil_mode": ceil}, torch.tensor(X)
    average = DEFINITIONS["AveragePool"]({**attributes, "count_include_pad": zeros}, X)
    np.testing.assert_allclose(average, F.avg_pool2d(x, kernel, stride, pads, ceil, zeros).numpy(), atol=1e-12)
    largest = DEFINITIONS["MaxPool"]({**attributes, "dilations": dilation}, X)
    np.testing.assert_array_equal(largest, F.max_pool2d(x, kernel, stride, pads, dilation, ceil).numpy())
