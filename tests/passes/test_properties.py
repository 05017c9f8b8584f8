"""On random small graphs, every pass keeps the outputs, and a second run of it changes nothing."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.passes.graphs import assert_same_outputs, norm_constants, normal, parse, rewritten
from workbench.passes import prepare
from workbench.passes.pipeline import PASSES, REQUIRED


class RandomGraph:
    """Each step reads one of the latest values, so that chains are common and forks happen."""

    def __init__(self, draw):
        self.draw, self.lines, self.constants = draw, [], {}
        self.shapes = {"x": (2, *(self.pick([1, 2, 3, 4]) for _ in range(3)))}

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def constant(self, array):
        self.constants[name := f"k{len(self.constants)}"] = array
        return name

    def weights(self, *shape):
        return self.constant(normal(*shape, seed=len(self.constants)))

    def emit(self, text, shape):
        self.shapes[name := f"v{len(self.lines)}"] = tuple(shape)
        self.lines.append(f"{name} = {text}")
        return name

    def unary(self, x, shape):
        self.emit(f"{self.pick(['Relu', 'Neg', 'Identity', 'Dropout', 'Softplus'])}({x})", shape)

    def with_constant(self, x, shape):
        sizes = [self.pick([1, 1, size]) for size in shape][self.pick(range(len(shape) + 1)) :]
        operands = self.draw(st.permutations([x, self.weights(*sizes)]))
        self.emit(f"{self.pick(['Add', 'Mul', 'Sub'])}({', '.join(operands)})", shape)

    def join(self, x, shape):
        other, axis = (
            self.pick(name for name, each in self.shapes.items() if each == shape),
            self.pick(range(len(shape))),
        )
        if self.pick([True, False]):
            self.emit(f"Add({x}, {other})", shape)
        else:
            self.emit(f"Concat<axis={axis}>({x}, {other})", [n * (1 + (i == axis)) for i, n in enumerate(shape)])

    def transpose(self, x, shape):
        perm = self.draw(st.permutations(range(len(shape))))
        return self.emit(f"Transpose<perm={perm}>({x})", [shape[axis] for axis in perm]), perm

    def detour(self, x, shape):
        x, perm = self.transpose(x, shape)
        self.pick([self.unary, self.with_constant, self.join, self.pad, self.reduce])(x, self.shapes[x])
        x, shape = list(self.shapes.items())[-1]
        if len(shape) == len(perm):
            back = np.argsort(perm).tolist()
            self.emit(f"Transpose<perm={back}>({x})", [shape[axis] for axis in back])

    def reshape(self, x, shape):
        rest = int(np.prod(shape[1:]))
        new = self.pick([shape, (shape[0], rest), (shape[0], 1, rest), (shape[0], shape[-1], rest // shape[-1], 1)])
        self.emit(f"Reshape({x}, {self.constant([self.pick([0, -1]), *new[1:]])})", new)

    def reduce(self, x, shape):
        axis, keep = self.pick(range(1, len(shape))), self.pick([0, 1]) or int(len(shape) == 2)
        self.emit(
            f"ReduceMax<keepdims={keep}>({x}, {self.constant([axis])})",
            (*shape[:axis], *[1] * keep, *shape[axis + 1 :]),
        )

    def pad(self, x, shape):
        pads = np.array([[self.pick([0, 1] if axis > 1 else [0, 0, 0, 1]) for axis in range(len(shape))] for _ in "ab"])
        self.emit(f"Pad({x}, {self.constant(pads.reshape(-1))})", (shape + pads.sum(0)).tolist())

    def weighted(self, x, shape):
        if len(shape) > 2 and self.pick([True, True, False]):
            weight = self.weights(3, shape[1], *[2] * (len(shape) - 2))
            self.emit(f'Conv<auto_pad="SAME_UPPER">({x}, {weight})', (shape[0], 3, *shape[2:]))
        else:
            self.emit(f"MatMul({x}, {self.weights(shape[-1], 3)})", (*shape[:-1], 3))

    def norm(self, x, shape):
        operands = map(self.constant, norm_constants(shape[1], len(self.constants)).values())
        self.emit(f"BatchNormalization({x}, {', '.join(operands)})", shape)

    def quantize(self, x, shape):
        grid = f"{self.constant(self.pick([0.05, 0.05, 0.3]))}, {self.constant(np.int8(0))}"
        self.lines.append(f"q{len(self.lines)} = QuantizeLinear({x}, {grid})")
        self.emit(f"DequantizeLinear(q{len(self.lines) - 1}, {grid})", shape)

    def model(self, quantized):
        steps = [self.unary, self.with_constant, self.join, self.transpose, self.detour, self.reshape, self.reduce]
        # A fold may move a value across a rounding boundary, so a quantized graph has no weights.
        steps += [self.quantize] * 4 if quantized else [self.weighted, self.weighted, self.norm]
        for _ in range(self.pick(range(2, 11))):
            x = list(self.shapes)[max(-self.pick([1, 1, 1, 2, 3]), -len(self.shapes))]
            self.pick([*steps, self.pad])(x, self.shapes[x])
        names = list(self.shapes)[1:]
        outputs = dict.fromkeys([names[-1], self.pick([names[-1]] * len(names) + names)])
        results = ", ".join(f"float[{','.join('?' * len(self.shapes[name]))}] {name}" for name in outputs)
        sizes = ",".join(map(str, (self.pick(["N", 2]), *self.shapes["x"][1:])))
        return parse(f"(float[{sizes}] x) => ({results})", "\n".join(self.lines), **self.constants)


@st.composite
def graphs(draw):
    graph = RandomGraph(draw)
    return graph.model(quantized=graph.pick([False, False, True])), {"x": normal(*graph.shapes["x"])}


@settings(max_examples=120)
@given(graphs())
def test_each_pass_alone(case):
    model, feed = case
    for each in PASSES:
        if each not in REQUIRED and prepare(model, only=each.name).model is not model:
            rewritten(model, feed, only=each.name)


@settings(max_examples=300)
@given(graphs())
def test_the_whole_pipeline(case):
    model, feed = case
    assert_same_outputs(model, prepare(model).model, feed)
