"""An operator that gir does not know, given a shape rule and an evaluator, so that it folds like any other."""

import numpy as np

import gir
from gir.ops import Add


@gir.operator(tf="Staircase(x: T) -> (y: T)", onnx="example::Staircase")
class Staircase(gir.Op):
    step: float = 1.0

    def infer(self, x: gir.Value) -> gir.Type:
        return x.type

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.floor(x / self.step) * self.step


if __name__ == "__main__":
    model = gir.Model("tf")
    with gir.Edit(model.graph) as b:
        x = b.add_input("x", gir.Type(gir.dtypes.float32, (3,)))
        b.add_output(b(Add, x, b.native("Staircase", np.float32([0.4, 0.6, 1.7]), step=0.5)), "y")
    print(model)
    assert gir.optimize(model).after == {"AddV2": 1}
    print(model)
