import numpy as np
import pytest

import workbench as wb

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.networks.resnet import resnet18  # noqa: E402
from workbench.qat import torch as qat  # noqa: E402
from workbench.qat.torch import QuantDescriptor, TensorQuantizer, calibrating  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def resnet():
    return resnet18()


@pytest.mark.parametrize(
    ("options", "lowest", "highest"),
    [({}, -128, 127), ({"narrow_range": True}, -127, 127), ({"unsigned": True}, 0, 255), ({"num_bits": 3}, -4, 3)],
)
def test_rounding_equals_torchs_own(options, lowest, highest):
    x = torch.randn(500)
    expected = torch.fake_quantize_per_tensor_affine(x, 1.5 / highest, 0, lowest, highest)
    torch.testing.assert_close(TensorQuantizer(QuantDescriptor(amax=1.5, **options))(x), expected)
    integers = TensorQuantizer(QuantDescriptor(amax=1.5, fake_quant=False, **options))(x)
    torch.testing.assert_close(integers, (expected * highest / 1.5).round(), rtol=0, atol=0)


@pytest.mark.parametrize("axis", [0, -1])
def test_without_amax_each_channel_takes_its_own(axis):
    x = torch.randn(4, 5)
    scale = x.abs().amax(axis + 1) / 127
    expected = torch.fake_quantize_per_channel_affine(x, scale, torch.zeros(len(scale)).int(), axis % 2, -128, 127)
    torch.testing.assert_close(TensorQuantizer(QuantDescriptor(axis=axis))(x), expected)
    assert not TensorQuantizer(QuantDescriptor(axis=axis))(torch.zeros(2, 2)).any()


def test_gradients_pass_inside_the_range_and_pull_amax_towards_what_is_clipped():
    x = torch.tensor([-3.0, -0.4, 0.0, 1.0, 3.0, 4.0], requires_grad=True)
    quantizer = TensorQuantizer(QuantDescriptor(amax=1.0, learn_amax=True, narrow_range=True))
    quantizer(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([0.0, 1, 1, 1, 0, 0]))
    assert list(quantizer.parameters()) == [quantizer.amax]
    assert float(quantizer.amax.grad) == pytest.approx(-1 + 2, abs=0.01)


def test_the_switches():
    x, quantizer = torch.randn(100), TensorQuantizer(QuantDescriptor(4))
    quantizer.disable_quant()
    quantizer.enable_calib()
    assert quantizer(x) is x
    quantizer.disable()
    quantizer(10 * x)
    quantizer.load_calib_amax()
    assert quantizer.amax == x.abs().max()
    quantizer.enable_quant()
    assert quantizer(x) is x
    quantizer.enable()
    assert len(quantizer(x).unique()) <= 16


def test_calibrating_sets_the_ranges_and_restores_the_modes():
    described = {"quant_desc_input": QuantDescriptor(calib_method=wb.Percentile(99))}
    model = nn.Sequential(qat.QuantConv2d(3, 4, 3, **described), nn.BatchNorm2d(4))
    x = torch.randn(16, 3, 16, 16)
    with calibrating(model):
        for batch in x.split(4):
            model(batch)
    assert float(model[0].input_quantizer.amax) == pytest.approx(np.percentile(x.abs(), 99), rel=0.02)
    torch.testing.assert_close(model[0].weight_quantizer.amax.ravel(), model[0].weight.abs().amax((1, 2, 3)))
    assert model[1].training and model[0].input_quantizer.quantizes and not model[1].running_mean.any()
    with pytest.raises(wb.WorkbenchError, match="Nothing was calibrated"), calibrating(model):
        pass

    fresh = nn.Sequential(qat.QuantConv2d(3, 4, 3), nn.BatchNorm2d(4))
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh.eval()(x), model.eval()(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["Linear", *(f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3))]
)
def test_a_module_is_its_float_class_on_rounded_operands(name):
    arguments, shape = ((3, 4), (2, 3)) if name == "Linear" else ((3, 4, 3, 2, 1), (2, 3, *[5] * int(name[-2])))
    plain, x = getattr(nn, name)(*arguments), torch.randn(shape)
    module = getattr(qat, f"Quant{name}")(*arguments, quant_desc_input=QuantDescriptor(4, amax=2.0))
    module.load_state_dict(plain.state_dict())
    result = module(x)
    qat.quant_weight_inplace(module)
    channels = module.weight.detach().movedim(int("Transpose" in name), 0).flatten(1)
    steps = channels / channels.abs().amax(1, keepdim=True) * 127
    torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)
    plain.weight.data = module.weight.data
    torch.testing.assert_close(result, plain(torch.fake_quantize_per_tensor_affine(x, 2 / 7, 0, -8, 7)))


def test_a_model_of_quantized_modules_exports_with_its_own_scales():
    narrow = {"quant_desc_weight": QuantDescriptor(4, axis=0, narrow_range=True)}
    model = nn.Sequential(qat.QuantConv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), qat.QuantLinear(64, 5, **narrow))
    x = torch.randn(8, 3, 6, 6)
    with pytest.raises(wb.WorkbenchError, match="calibrating"):
        wb.load(model, x)
    with calibrating(model):
        model(x)
    quantized = wb.load(model, x, target="tensorrt", threads=1).quantize()
    np.testing.assert_allclose(quantized.run(x), model(x).detach(), atol=1e-5)
    assert {site.layer for site in quantized.plan.all_sites} == {"0", "3"}


@pytest.mark.parametrize(
    "options", [{"num_bits": 1}, {"calib_method": "entrophy"}, {"amax": -1.0}, {"amax": [1.0, 2.0]}, {"axis": "0"}]
)
def test_a_bad_descriptor_is_refused(options):
    with pytest.raises(wb.WorkbenchError, match=next(iter(options)).removeprefix("num_")):
        QuantDescriptor(**options)


@pytest.mark.parametrize(
    ("patterns", "count"),
    [(["downsample.0.weight"], 3), (["conv1", "downsample"], 18), (["downsample.*.weight$"], 6),
     (["downsample.*.wei$"], 0), (["fc", "fc.bias"], 2)],
)  # fmt: skip
def test_match_parameters(resnet, patterns, count):
    assert len(qat.match_parameters(resnet, patterns)) == count


def test_groups_step_with_their_own_options():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    groups = qat.group_parameters(model, [["0"], ["weight"]], lrs=[0.5, 0.25], momentums=[0, 0.9], weight_decays=[0, 0])
    before = [parameter.detach().clone() for parameter in model.parameters()]
    sum(parameter.sum() for parameter in model.parameters()).backward()
    torch.optim.SGD(groups, lr=1.0).step()
    moved = [float((old - new.detach()).mean()) for old, new in zip(before, model.parameters(), strict=True)]
    assert moved == pytest.approx([0.5, 0.5, 0.25, 0])


def test_bad_groups_are_refused_before_the_model_is_touched():
    with pytest.raises(TypeError, match="must be list of list of patterns"):
        qat.group_parameters(None, [["conv1"], "bn1"])
    for option in ("lrs", "momentums", "weight_decays"):
        with pytest.raises(TypeError, match="must match"):
            qat.group_parameters(None, [["conv1"], ["bn1"]], **{option: [0.1]})


def test_freeze_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    qat.freeze_parameters(model, [r"0\."])
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, False, True, True]
    with pytest.warns(UserWarning, match="No parameter matches"):
        qat.freeze_parameters(model, ["wieght"])
