import pickle
import subprocess
import sys
import zipfile

import pytest

import workbench as wb
from tests import corpus
from workbench import demo


class Marker:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


@pytest.mark.parametrize("name", ["model.pt", "model.onnx", "zipped.pth", "zipped.pt2"])
def test_a_pickle_is_refused_unopened_whatever_its_name(tmp_path, name):
    content = pickle.dumps(Marker(tmp_path / "ran"))
    if name.startswith("zipped"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("model/data.pkl", content)
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=r"pickled checkpoint.*torch\.load"):
        wb.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "module", "extra"), [("a.pt2", "torch", "torch"), ("a.keras", "tensorflow", "keras")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, name, module, extra):
    (tmp_path / name).write_bytes(b"PK")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(wb.WorkbenchError, match=rf"pip install 'quant-workbench\[{extra}\]'"):
        wb.load(tmp_path / name)


def test_a_folder_that_is_no_saved_model_is_refused(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="folder"):
        wb.load(tmp_path)


def test_tflite_is_known_by_its_content(tmp_path):
    content = corpus.tiny_file("dscnn.float.tflite").read_bytes()
    (tmp_path / "model.bin").write_bytes(content)
    assert wb.op_frequencies(tmp_path / "model.bin")["Conv"] == wb.op_frequencies(content)["Conv"] == 9


@pytest.mark.parametrize("name", corpus.TINY)
def test_the_published_float_tflite_files_compile_for_the_npu(name):
    data = corpus.model(name).read_calibration(16)
    bench = wb.load(corpus.tiny_file(f"{name}.float.tflite"), data, target="ethos-u55-128", threads=1)
    assert bench.compile().cpu_ops == []


def test_onnx_needs_no_framework():
    code = (
        f"import sys, workbench as wb; wb.load({str(demo.MODEL)!r}).plan;"
        "sys.exit(sorted({'torch', 'tensorflow', 'keras'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
