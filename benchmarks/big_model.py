"""Peak memory to load, quantize and save a model of over 2 GB, as a multiple of its size.

Run: python -m benchmarks.big_model   (needs 3 GB of temporary disk)
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

WIDTH, LAYERS = 4096, 34


def write_model(folder: Path) -> Path:
    """A stack of dense layers, written one at a time so that making it takes little memory."""
    rng, nodes, weights, value = np.random.default_rng(0), [], [], "x"
    with (folder / "big.data").open("wb") as data:
        for index in range(LAYERS):
            tensor = onnx.TensorProto(name=f"w{index}", data_type=1, dims=[WIDTH, WIDTH], data_location=1)
            for key, entry in {"location": "big.data", "offset": data.tell(), "length": WIDTH * WIDTH * 4}.items():
                tensor.external_data.add(key=key, value=str(entry))
            ((rng.random((WIDTH, WIDTH), np.float32) - 0.5) * np.float32((24 / WIDTH) ** 0.5)).tofile(data)
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [value, tensor.name], [f"product{index}"], f"dense{index}"))
            nodes.append(helper.make_node("Relu", [f"product{index}"], [value := f"y{index}"], f"relu{index}"))
    ends = [[helper.make_tensor_value_info(name, 1, ["N", WIDTH])] for name in ("x", value)]
    graph = helper.make_graph(nodes, "big", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), folder / "big.onnx")
    return folder / "big.onnx"


def main() -> None:
    import workbench as wb

    with tempfile.TemporaryDirectory() as folder:
        path = write_model(Path(folder))
        size, start = path.with_suffix(".data").stat().st_size, time.process_time()
        bench = wb.load(path, np.random.default_rng(1).standard_normal((16, WIDTH), np.float32), threads=1)
        saved = bench.quantize().save(Path(folder) / "big.int8.onnx")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"{size / 1e9:.2f} GB -> {saved.stat().st_size / 1e9:.2f} GB in {time.process_time() - start:.0f} s")
        print(f"peak resident memory, mapped weights included: {peak / size:.2f} x the model")


if __name__ == "__main__":
    main()
