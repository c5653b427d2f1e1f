"""The checker, and what becomes of a rule or an operator that is at fault."""

import numpy as np
import onnx
import pytest
from expressions import tf_case
from referees import assert_same, onnx_model, random, run
from releases import needs_pinned

import gir
from gir import ops
from gir.errors import RewriteError
from gir.ir import checker
from gir.passes.manager import registry

X = random(2, 3)


def model_of(body, opset=18, **constants):
    return onnx_model(f"g (float[2,3] x, int64[2,3] i) => (float[2,3] y) {{ {body} }}", opset, **constants)


@pytest.fixture
def as_users_run_it(monkeypatch):
    monkeypatch.setattr(checker, "strict", False)


@pytest.mark.parametrize(
    ("body", "opset", "words"),
    [
        ("y = Add(x)", 18, "do not fit its schema"),
        ("y = Concat<axis=0>(x, , x)", 18, "do not fit its schema"),
        ("y = Concat(x, x)", 18, "needs the attribute axis"),
        ("y = Add(x, i)", 18, "float32 with int64"),
        ("y = Relu(i)", 13, "no Relu for int64"),
        ("y = Gelu(x)", 18, "opset 18 has no Gelu"),
        ("y = Cast<to=17>(x)", 18, "no Cast for float8"),
        ("y = ReduceSum<axes=[0]>(x)", 13, "has no axes"),
        ("y = Clip(x, x)", 18, "cannot have rank 2"),
    ],
)
def test_invalid_onnx_nodes(body, opset, words):
    message = model_of(body, opset)
    assert words in checker.invalidity(gir.load(message).graph.value("y").node)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(message, {"x": X, "i": X.astype(np.int64)})


@pytest.mark.parametrize("op_type", ["LogicalAnd", "Conv2D", "Neg"])
def test_invalid_tensorflow_nodes(op_type):
    message, feeds = tf_case("tf.add(x, x, name='sum')", x=X)
    assert checker.invalidity(gir.load(message).graph.node("sum")) is None
    message.node[1].op = op_type
    assert checker.invalidity(gir.load(message).graph.node("sum"))
    with pytest.raises(Exception, match=f"{op_type}|incompatible"):
        run(message, feeds)


def forget_a_reader(graph):
    graph.value("t").uses.clear()


def name_two_alike(graph):
    graph.value("t").label = "y"


def drop_a_producer(graph):
    graph.value("t").node.alive = False


@pytest.mark.parametrize("damage", [forget_a_reader, name_two_alike, drop_a_producer])
def test_broken_invariants(damage):
    model = gir.load(model_of("t = Abs(x) y = Sin(t)"))
    checker.assert_model_sound("loading", model)
    damage(model.graph)
    with pytest.raises(RewriteError, match="after damage"):
        checker.assert_model_sound("damage", model)


def raising(b, *bound):
    raise KeyError("a typo")


def of_another_shape(b, *bound):
    return b(ops.Transpose((1, 0)), b.root.operands[0])


def unable_to_run(b, *bound):
    return b.native("MatMul", b.root.operands[0], np.ones((4, 3), np.float32))


@pytest.fixture(params=[raising, of_another_shape, unable_to_run])
def with_a_faulty_rule(request, monkeypatch):
    (rule,) = (rule for rule in registry.find("remove_passthrough").rules if rule.name == "remove_identity")
    monkeypatch.setattr(rule, "function", request.param)
    return model_of("t = Identity(x) n = Neg(t) m = Neg(n) y = Sin(m)")


def test_a_faulty_rule_is_an_error_in_the_tests(with_a_faulty_rule):
    with pytest.raises((KeyError, RewriteError)):
        gir.optimize(gir.load(with_a_faulty_rule))


def test_a_faulty_rule_is_dropped_with_a_note(with_a_faulty_rule, as_users_run_it):
    report = gir.optimize(model := gir.load(with_a_faulty_rule))
    assert model.operator_counts() == {"Identity": 1, "Sin": 1}
    assert any("remove_identity" in note and "left alone" in note for note in report.notes)
    assert_same(run(gir.to_message(model), {"x": X, "i": X.astype(np.int64)}), [np.sin(X)])


@pytest.fixture
def with_a_typo(monkeypatch):
    monkeypatch.setattr(ops.Sin, "infer", lambda self, x: {}["dtpye"])
    return model_of("y = Sin(x)")


def test_a_typo_in_an_operator_is_an_error_in_the_tests(with_a_typo):
    with pytest.raises(KeyError):
        gir.optimize(gir.load(with_a_typo))


def test_a_typo_in_an_operator_is_not_silent(with_a_typo, as_users_run_it):
    with pytest.warns(gir.Note, match="dtpye"):
        gir.optimize(gir.load(with_a_typo))


def test_an_invalid_new_node_is_not_written(tmp_path):
    model = gir.load(model_of("y = Max(x, zero)", zero=np.float32(0)))
    gir.optimize(model)
    model.graph.set_op_type(model.graph.value("y").node, "Not")
    with pytest.raises(gir.GirError, match="nothing was written"):
        gir.save(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("body", "opset", "constants"),
    [
        ("y = Resize(x, , s)", 13, {"s": np.float32([1, 1.4])}),
        ("t = ReduceSum(x, a) y = Add(x, t)", 13, {"a": [0]}),
        ("y = LayerNormalization(x, s)", 17, {"s": random(3)}),
        ("t = GreaterOrEqual(x, z) y = Where(t, x, z)", 16, {"z": np.float32(0)}),
        ("y = HardSwish(x)", 14, {}),
    ],
)
def test_a_move_to_an_old_opset_is_valid(body, opset, constants):
    message = onnx_model(f"g (float[2,3] x) => (float[2,?] y) {{ {body} }}", opset, **constants)
    gir.optimize(model := gir.load(message), opset=11)
    onnx.checker.check_model(result := gir.to_message(model), full_check=True)
    assert_same(run(result, {"x": X}), run(message, {"x": X}))


def test_a_type_that_an_opset_lacks_is_refused():
    needs_pinned("onnx", "1.18 takes no float8 arrays")
    zero = np.zeros((), gir.dtypes.named("float8_e4m3fn").numpy)
    message = model_of("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", 19, s=np.float32(0.1), z=zero)
    with pytest.raises(gir.GirError, match="float8"):
        gir.optimize(gir.load(message), opset=17)
