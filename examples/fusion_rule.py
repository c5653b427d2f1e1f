"""A fusion rule, written once for both formats. Also a plugin: `gir optimize IN -o OUT --plugin fusion_rule.py`."""

import gir
from gir.ops import Add, Exp, Log, Softplus


@gir.rule(Log.of(Add.of(Exp.of("x"), 1)), fast_math=True)
def fuse_softplus(b: gir.Edit, x: gir.Value) -> gir.Value:
    """log(exp(x) + 1) is softplus(x), except that the first overflows."""
    return b(Softplus, x)


if __name__ == "__main__":
    for dialect in ("tf", "onnx"):
        model = gir.Model(dialect)
        with gir.Edit(model.graph) as b:
            x = b.add_input("x", gir.Type(gir.dtypes.float32, (8,)))
            b.add_output(b(Log, b(Add, 1.0, b(Exp, x))), "y")
        report = gir.optimize(model, passes=["fuse_softplus"], fast_math=True)
        assert report.after == {"Softplus": 1}
        print(model)
