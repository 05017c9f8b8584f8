"""The time of a click, and of `sensitivity`, in float passes of the same 32 images. ResNet-18, one thread, CPU time.

python -m benchmarks.feedback [--exhaustive]
"""

import statistics
import sys
import time

import onnxruntime as ort

import workbench as wb
from tests import corpus


def seconds(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def float_pass(path, images):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return min(seconds(lambda: [session.run(None, {name: image[None]}) for image in images])[0] for _ in range(3))


def toggle(bench, layer):
    bench.recipe = wb.Recipe().skip(layer)
    return bench.evaluate().sqnr_db


def main(exhaustive):
    model = corpus.model("resnet18")
    images = model.read_calibration(32)
    unit = float_pass(model.path, images)
    print(f"float pass of {len(images)} images: {unit:.2f} s")

    def opened():
        bench = wb.load(model.path, images, threads=1)
        bench.evaluate()
        return bench

    bench = opened()
    layers = [name for name, layer in bench.model.layers.items() if layer.weight is not None]
    clicks = [seconds(lambda layer=layer: toggle(bench, layer))[0] / unit for layer in layers]
    print(f"toggle to new SQNR: median {statistics.median(clicks):.2f}, worst {max(clicks):.2f} (target 0.35)")

    spent, quick = seconds(opened().sensitivity)
    print(f"sensitivity of {len(quick.table)} layers, {quick.samples} images a figure: {spent / unit:.1f} (target 12)")
    if exhaustive:
        bench = opened()
        spent, full = seconds(lambda: bench.sensitivity(samples=len(images)))
        ours, theirs = quick.table["sqnr_db"], full.table["sqnr_db"]
        print(f"the same, {full.samples} images a figure: {spent / unit:.1f}")
        shared = len(set(ours.index[:5]) & set(theirs.index[:5]))
        print(
            f"rank correlation {ours.corr(theirs, method='spearman'):.2f}, {shared} of the worst 5 the same, ", end=""
        )
        print(f"largest difference {(ours - theirs).abs().max():.1f} dB")


if __name__ == "__main__":
    main("--exhaustive" in sys.argv)
