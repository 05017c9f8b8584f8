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
