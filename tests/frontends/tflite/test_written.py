"""Files written here: forms that today's converter no longer makes, and broken ones."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.frontends.tflite.editing import constant, one_op, pack, tensor
from tests.frontends.tflite.litert import assert_matches_litert
from workbench.errors import ModelError
from workbench.frontends.tflite import load_tflite

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.normal(size=shape).astype(np.float32)


def conv(dtype, weights, bias, zero_point=0, step=0.05):
    options = schema.Conv2DOptionsT(strideH=2, strideW=1, fusedActivationFunction=schema.ActivationFunctionType.RELU6)
    source, result = (tensor(shape, dtype, step, zero_point) for shape in ((1, 6, 5, 2), (1, 3, 5, 4)))
    return one_op("CONV_2D", [source, weights, bias], result, options)


def int8_conv():
    scales = np.float32([0.01, 0.002, 0.003, 0.004])
    weights = constant(rng.integers(-127, 128, (4, 3, 3, 2), np.int8), scale=scales)
    return conv("int8", weights, constant(np.int32([900, -50, 0, 7]), scale=scales * 0.05), -5)


def uint8_conv():
    weights = constant(rng.integers(0, 256, (4, 3, 3, 2), np.uint8), scale=0.004, zero_point=100)
    return conv("uint8", weights, constant(np.int32([900, -50, 0, 7]), scale=0.004 * 0.05), 120)


def int4_conv():
    weights = tensor((4, 3, 3, 2), "int4", [0.1] * 4, data=rng.integers(0, 256, 36, np.uint8))
    return conv("int8", weights, constant(np.int32([90, -50, 0, 7])))


def int16_conv():
    weights = constant(rng.integers(-127, 128, (4, 3, 3, 2), np.int8), scale=[0.004] * 4)
    return conv("int16", weights, constant(np.int64([900_000, -50_000, 0, 7]), scale=[0.004 * 4e-4] * 4), step=4e-4)


@pytest.mark.parametrize("make", [int8_conv, uint8_conv, int4_conv, int16_conv])
def test_integer_convolutions_are_within_one_step(make):
    content = pack(make())
    assert_matches_litert(load_tflite(content), content, [noise(1, 6, 5, 2)], steps=1)


def test_a_bias_may_carry_the_axis_of_its_weights_as_early_converters_wrote_it():
    model = int8_conv()
    valid = pack(model)
    model.subgraphs[0].tensors[2].quantization.quantizedDimension = 3
    assert_matches_litert(load_tflite(pack(model)), valid, [noise(1, 6, 5, 2)], steps=1)


FLAGS, WHOLE = np.array([[True, False, True]]), np.int32([[5, 1, 12]])
OPS = {
    "PRELU": ([noise(1, 2, 2, 3)], [noise(1, 1, 3)], tensor((1, 2, 2, 3)), None),
    "RELU_0_TO_1": ([noise(2, 9)], [], tensor((2, 9)), None),
    "SOFTMAX": ([noise(2, 9)], [], tensor((2, 9)), schema.SoftmaxOptionsT(beta=0.3)),
    "GELU": ([noise(2, 9)], [], tensor((2, 9)), schema.GeluOptionsT(approximate=False)),
    "SQUEEZE": ([noise(2, 1, 3)], [], tensor((2, 3)), schema.SqueezeOptionsT(squeezeDims=[1])),
    "SELECT": ([FLAGS, noise(1, 3), noise(1, 3)], [], tensor((1, 3)), None),
    "LOGICAL_NOT": ([FLAGS], [], tensor((1, 3), "bool"), None),
    "BITWISE_XOR": ([WHOLE], [WHOLE + 3], tensor((1, 3), "int32"), None),
    "BROADCAST_ARGS": ([WHOLE[0]], [np.int32([4, 1])], tensor((3,), "int32"), None),
    "EMBEDDING_LOOKUP": ([WHOLE[0]], [noise(13, 2)], tensor((3, 2)), None),
    "FULLY_CONNECTED": ([noise(2, 2, 2, 3)], [noise(5, 12)], tensor((2, 5)), schema.FullyConnectedOptionsT()),
}


@pytest.mark.parametrize("kind", OPS)
def test_single_ops(kind):
    inputs, constants, result, options = OPS[kind]
    operands = [*(tensor(x.shape, x.dtype.name) for x in inputs), *map(constant, constants)]
    content = pack(one_op(kind, operands, result, options))
    assert_matches_litert(load_tflite(content), content, inputs)


def test_a_truncated_file_is_refused_wherever_it_ends():
    content = pack(int8_conv())
    for end in range(0, len(content) - 8, 7):
        with pytest.raises(ModelError, match="truncated|empty|not a TFLite model"):
            load_tflite(content[:end])


def test_a_damaged_file_loads_or_gets_a_model_error():
    content, outcomes = pack(int8_conv()), set()
    for position in range(8, len(content), 2):
        damaged = bytearray(content)
        damaged[position] ^= 0x15
        try:
            outcomes.add(type(load_tflite(bytes(damaged))).__name__)
        except ModelError:
            outcomes.add("refused")
    assert outcomes == {"Model", "refused"}


def test_a_file_compiled_by_vela_says_so(tmp_path):
    (tmp_path / "conv.tflite").write_bytes(pack(int8_conv()))
    subprocess.run([sys.executable, "-m", "ethosu.vela", "conv.tflite"], cwd=tmp_path, check=True, capture_output=True)
    with pytest.raises(ModelError, match="already been compiled by Vela"):
        load_tflite(tmp_path / "output" / "conv_vela.tflite")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelError, match="absent.tflite"):
        load_tflite(tmp_path / "absent.tflite")


def test_reading_does_not_load_tensorflow(tmp_path):
    (tmp_path / "conv.tflite").write_bytes(pack(int8_conv()))
    code = "import sys; from workbench.frontends import load_model; load_model('conv.tflite'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "tensorflow" not in loaded.stdout.split()
