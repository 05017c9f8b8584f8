"""Training on a GPU. Skipped without one."""

import numpy as np
import pytest

import workbench as wb

torch = pytest.importorskip("torch")
from tests.networks import torch_models  # noqa: E402
from tests.qat.test_torch_training import FOUR_BITS, IMAGES, assert_agrees  # noqa: E402
from workbench.qat.torch import QuantConv2d, calibrating  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize(("loaded_on", "autocast"), [("cuda", False), ("cpu", True)])
def test_a_copy_trains_on_the_gpu_and_exports_from_it(loaded_on, autocast):
    torch.manual_seed(0)
    original, x = torch_models.Mobile().to(loaded_on), torch.tensor(IMAGES).cuda()
    model = wb.load(original, x, recipe=FOUR_BITS).trainable(learn_ranges=True)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {loaded_on}
    optimizer, losses = torch.optim.Adam(model.cuda().parameters(), 3e-3), []
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=autocast):
            loss = torch.nn.functional.cross_entropy(model(x), torch.arange(len(x)).cuda() % 5)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.mean(losses[-5:]) < 0.9 * losses[0]
    quantized = wb.load(model).quantize()
    assert_agrees(model.cpu(), {"image": IMAGES}, quantized)


def test_a_quantized_module_calibrates_on_the_gpu():
    conv, x = QuantConv2d(3, 4, 3, device="cuda"), torch.tensor(IMAGES).cuda()
    with calibrating(conv):
        conv(x)
    assert conv.input_quantizer.amax == x.abs().max()
    torch.testing.assert_close(conv(x).cpu(), conv.cpu()(x.cpu()), atol=5e-3, rtol=0)
