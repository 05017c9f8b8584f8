import onnx
import pytest

import workbench as wb
from tests.nets import Net, decibels, run, samples, small_cnn

X = samples(3, 8, 8)


def external(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(small_cnn(), folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    return folder / "net.onnx"


def test_path_bytes_proto_and_external_data_give_the_same_model(tmp_path):
    onnx.save(small_cnn(), tmp_path / "net.onnx")
    sources = [tmp_path / "net.onnx", str(external(tmp_path / "dé jà")), small_cnn().SerializeToString(), small_cnn()]
    results = [wb.load(source, X).quantize().save(tmp_path / "out" / f"{i}.onnx") for i, source in enumerate(sources)]
    assert len({path.read_bytes() for path in results}) == 1
    assert decibels(run(small_cnn(), X)[0], run(results[1], X)[0]) > 25


def test_the_users_objects_are_left_alone():
    proto, data = small_cnn(), X.copy()
    proto.graph.node[0].name = "/model/conv1/Conv"
    before = proto.SerializeToString()
    bench = wb.load(proto, data, input_shapes={"x": [2, 3, 8, 8]})
    bench.quantize()
    bench.evaluate().layers.min()
    assert proto.SerializeToString() == before and (data == X).all()
    assert bench.model.outputs[0].shape == [2, 10]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (small_cnn().SerializeToString()[:3000], "truncated"),
        (small_cnn().SerializeToString()[:2], "truncated"),
        (b"", "empty"),
        (b"<html>Not Found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(5),
)
def test_a_bad_file_names_itself_and_the_cause(content, message, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=f"bad.onnx.*{message}"):
        wb.load(tmp_path / "bad.onnx")


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    path = external(tmp_path / "model")
    with pytest.raises(wb.WorkbenchError, match="Pass the model's path"):
        wb.load(path.read_bytes())
    data = path.with_suffix(".data")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(wb.WorkbenchError, match="net.data is truncated"):
        wb.load(path)
    data.rename(tmp_path / "net.data")
    with pytest.raises(wb.WorkbenchError, match="net.data, which is missing"):
        wb.load(path)
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../net.data"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(wb.WorkbenchError, match="outside the model's folder"):
        wb.load(path)


def test_a_broken_graph_is_refused():
    proto = small_cnn()
    proto.graph.node[1].input[0] = "nowhere"
    with pytest.raises(wb.WorkbenchError, match="'nowhere', which nothing produces"):
        wb.load(proto)
    proto.graph.node[1].input[0] = "conv2"
    with pytest.raises(wb.WorkbenchError, match="cycle"):
        wb.load(proto)


def test_an_old_opset_and_wrong_input_shapes_are_refused():
    net = Net(opset=6)
    with pytest.raises(wb.WorkbenchError, match="opset 7 or later"):
        wb.load(net.model(net.relu(net.input([1]))))
    with pytest.raises(wb.WorkbenchError, match="Only dynamic dimensions"):
        wb.load(small_cnn(), input_shapes={"x": [1, 3, 9, 9]})


def nested_ifs(depth):
    """Built in place, since protobuf refuses to copy a message this deep."""
    proto = small_cnn()
    graph = proto.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "branch"
    return proto.SerializeToString()


def calling_functions(levels, calls):
    """Each function calls the next `calls` times; the last calls the first if there is only one."""
    proto = small_cnn()
    proto.graph.node.add(op_type="f0", domain="local")
    for level in range(levels):
        function = proto.functions.add(name=f"f{level}", domain="local")
        for _ in range(calls):
            function.node.add(op_type=f"f{level + 1 if levels > 1 else 0}", domain="local")
    return proto


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nested_ifs(25), "more than 24 deep"),
        (lambda: nested_ifs(60), "more than 24 deep"),
        (lambda: calling_functions(1, 1), "calls itself"),
        (lambda: calling_functions(12, 10), "more than 250,000 nodes"),
    ],
)
def test_a_graph_past_the_limits_is_refused(model, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(model())


def test_a_file_past_2_gib_is_refused_unread(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(wb.WorkbenchError, match="external"):
        wb.load(tmp_path / "huge.onnx")


def test_weights_that_are_fed_and_not_embedded_give_the_same_result(monkeypatch):
    net = Net()
    model, x = net.model(net.dense(net.relu(net.dense(net.input(["N", 300]), 300, 300)), 300, 4)), samples(300)
    monkeypatch.setattr("workbench.runtime.session._MOST_EMBEDDED_BYTES", 0)
    assert decibels(run(model, x)[0], wb.load(model, x).quantize().run(x)) > 30
