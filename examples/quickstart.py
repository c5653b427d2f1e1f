"""Build a small convolutional network the way an exporter leaves one, then optimize it with the `gir` command."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import gir


def build() -> gir.Model:
    random = np.random.default_rng(0)

    def weights(*shape: int) -> np.ndarray:
        return random.uniform(0.1, 1, shape).astype(np.float32)

    model = gir.Model("onnx")
    with gir.Edit(model.graph) as b:
        x = b.add_input("image", gir.Type(gir.dtypes.float32, (gir.sizes.symbol("batch"), 3, 32, 32)))
        for before, after in ((3, 16), (16, 32), (32, 64)):
            x = b.native("Conv", x, weights(after, before, 3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
            x = b.native("BatchNormalization", x, *(weights(after) for _ in range(4)))
            x = b.native("Identity", b.native("Relu", x))
        batch = b.native("Unsqueeze", b.native("Gather", b.native("Shape", x), np.int64(0)), [0])
        x = b.native("Reshape", x, b.native("Concat", batch, [-1], axis=0))
        x = b.native("MatMul", x, b.native("Transpose", weights(10, 1024)))
        b.add_output(b.native("Add", x, weights(10)), "logits")
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        gir.save(build(), Path(folder, "model.onnx"))
        print("$ gir optimize model.onnx -o small.onnx", flush=True)
        subprocess.run(
            [sys.executable, "-m", "gir", "optimize", "model.onnx", "-o", "small.onnx"], cwd=folder, check=True
        )
