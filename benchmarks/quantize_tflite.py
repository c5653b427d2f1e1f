"""Compare `gir quantize -o model.tflite` with the full-integer model that TensorFlow's converter makes.

    python benchmarks/quantize_tflite.py FOLDER [OPTIONS OF gir quantize]

FOLDER has model.onnx, and .npz samples of one size in calibration/ and trial/. The converter is given gir's SavedModel
of the model, and its result is kept in FOLDER/peers. Times are processor times on one thread, with XNNPACK.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def gir(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "gir", *map(str, arguments)], check=True)


def samples(folder: Path) -> list[dict[str, Any]]:
    return [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]


def convert_with_tensorflow(saved_model: Path, calibration: list[dict[str, Any]]) -> bytes:
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: iter(calibration)
    return bytes(converter.convert())


def load(path: Path, kernels: str = "AUTO") -> Callable[[dict[str, Any]], Any]:
    lite = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=OpResolverType[kernels])
    run = lite.get_signature_runner()
    return lambda sample: next(iter(run(**sample).values()))


def answers(run: Callable[[dict[str, Any]], Any], trial: list[dict[str, Any]]) -> Any:
    return np.concatenate([y.reshape(-1, y.shape[-1]) for y in map(run, trial)]).astype(np.float64)


def main(folder: Path, options: list[str], scratch: Path) -> None:
    model, trial = folder / "model.onnx", samples(folder / "trial")
    peer = folder / "peers" / "tensorflow.tflite"
    files = {"float": scratch / "float.tflite", "TensorFlow": peer, "gir": scratch / "gir.tflite"}
    sizes = [f"--input-shape={name}={','.join(map(str, x.shape))}" for name, x in trial[0].items()]
    gir("convert", model, "-o", files["float"], "-q", *sizes)
    if not peer.exists():
        # This way pools are padded with zeros. The converter would pad with the least float, and calibrate on that.
        gir("convert", files["float"], "-o", scratch / "saved", "-q")
        peer.parent.mkdir(exist_ok=True)
        peer.write_bytes(convert_with_tensorflow(scratch / "saved", samples(folder / "calibration")))
    gir("quantize", model, "-o", files["gir"], "--data", folder / "calibration", *sizes, *options)

    runs = {name: load(path) for name, path in files.items()}
    wanted = answers(runs["float"], trial)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(15):  # In turns, so that a busy machine slows all alike.
        for name, run in runs.items():
            start = time.process_time()
            run(trial[0])
            times[name].append(time.process_time() - start)
    print(f"{'':12}{'MB':>7}{'ms':>8}{'error':>8}{'no XNNPACK':>12}{'same top 1':>12}")
    for name, path in files.items():
        kinds = (runs[name], load(path, "BUILTIN_WITHOUT_DEFAULT_DELEGATES"))
        given = [wanted if name == "float" else answers(run, trial) for run in kinds]
        errors = [np.sqrt(np.mean((y - wanted) ** 2) / np.mean((wanted - wanted.mean(0)) ** 2)) for y in given]
        same = np.mean(given[0].argmax(1) == wanted.argmax(1))
        size, took = path.stat().st_size / 1e6, min(times[name]) * 1e3
        print(f"{name:12}{size:7.1f}{took:8.1f}{errors[0]:8.3f}{errors[1]:12.3f}{same:12.0%}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
