"""Work grows with a graph and no faster. It is counted in calls, which unlike seconds are the same on every run."""

import cProfile
import runpy
from pathlib import Path

import numpy as np
import pytest
from referees import run

import gir
from gir.ir import checker

_GRAPHS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "growth_graphs.py"))
SHAPES = _GRAPHS["SHAPES"] | _GRAPHS["TF_SHAPES"]


def calls(job, text):
    model, profile = gir.parse(text), cProfile.Profile()
    profile.runcall(job, model)
    return sum(entry.callcount for entry in profile.getstats())


def verify(model):
    assert gir.verify(model, model, interpret=True, samples=1)


def partition(model):
    gir.partition(model := gir.convert(model, "graphdef", skip=["simplify"]))
    gir.to_bytes(model)


@pytest.mark.parametrize(
    ("shape", "job", "size"),
    [
        ("concats", gir.optimize, 100),
        ("concats_apart", gir.optimize, 150),
        ("transposes", gir.optimize, 100),
        ("one_value_many_outputs", gir.optimize, 50),
        ("control_chain", gir.optimize, 260),
        ("control_chain", lambda model: gir.draw(model, "dot"), 200),
        ("no_op_chain", gir.optimize, 260),
        ("control_fan_in", gir.optimize, 240),
        ("wide_split", partition, 140),
        ("own_inputs", verify, 32),
    ],
)
def test_four_times_the_nodes(shape, job, size, monkeypatch):
    monkeypatch.setattr(checker, "strict", False)
    _, small, large = (calls(job, SHAPES[shape](nodes)) for nodes in (8, size, 4 * size))
    assert large / small < 5.2


def test_a_chain_of_concats_becomes_one():
    gir.optimize(model := gir.parse(SHAPES["concats"](100)))
    assert model.operator_counts() == {"Concat": 1, "Tanh": 2}
    assert model.graph.value("y").shape[1] == 404


@pytest.mark.parametrize("shape", ["control_chain", "no_op_chain", "control_fan_in"])
def test_every_effect_still_comes_before_the_output(shape):
    model = gir.parse(SHAPES[shape](450))
    checks = model.operator_counts()["CheckNumerics"]
    gir.optimize(model, outputs=["y"], skip=["strip_debug"])
    above = gir.ir.traversal.ancestors([gir.load(gir.to_bytes(model)).graph.node("y")])
    assert sum(node.op_type == "CheckNumerics" for node in above) == checks
    assert len(above) < checks + 8


def test_dropping_inputs_makes_one_new_list():
    model = gir.parse(SHAPES["unused_inputs"](20))
    graph, before = model.graph, model.graph.inputs
    for value in before[1:]:
        graph.remove(value.consumers[0])
        graph.remove(value.node)
    assert graph._inputs is before and len(before) == 11
    assert [value.name for value in model.copy().graph.inputs] == [value.name for value in graph.inputs] == ["x"]


def test_made_up_inputs_stay_small_however_many_there_are():
    model = gir.parse(SHAPES["many_ends"](150))
    [shapes] = gir.verify(model, model, interpret=True, samples=1).samples
    assert max(map(np.prod, shapes.values())) < 50


IMAGE = "float32[1,1,2,2] [1, 2, 3, 4]"
WIDE_WINDOW = "kernel_shape=[2000, 2000], pads=[999, 999, 999, 999]"
FAR_APART = "dilations=[40000, 40000], pads=[20000, 20000, 20000, 20000]"


@pytest.mark.parametrize(
    "statement",
    [
        f"c = MaxPool({IMAGE}) {{{WIDE_WINDOW}}}",
        f"c, where = MaxPool({IMAGE}) {{{WIDE_WINDOW}}}",
        f"c = AveragePool({IMAGE}) {{{WIDE_WINDOW}}}",
        f"c = Conv({IMAGE}, {IMAGE}) {{{FAR_APART}}}",
        f"c = Cast(ConvInteger(uint8[1,1,2,2] 1, uint8[1,1,2,2] 1) {{{FAR_APART}}}) {{to=1}}",
        f"c = ConvTranspose({IMAGE}, {IMAGE}) {{strides=[40000, 40000], pads=[20000, 20000, 20000, 20000]}}",
        f"c = LRN({IMAGE}) {{size=1000000001}}",
        f"c = RoiAlign({IMAGE}, float32[1,4] [0, 0, 1, 1], int64[1] 0) {{sampling_ratio=40000}}",
        f'c = Einsum({", ".join(["float32[999] 1"] * 4)}) {{equation="a,b,c,d->"}}',
    ],
    ids=lambda statement: statement.split("(")[0].split()[-1],
)
def test_a_small_result_that_takes_long_is_not_folded(statement):
    model = gir.parse(f"model onnx 18\ngraph(x: float32[1]) {{\n{statement}\ny = Add(x, c)\nreturn y\n}}")
    assert model.graph.value("c").tensor is None
    gir.optimize(model)
    assert model.graph.value("c").tensor is None


def test_a_product_of_weights_is_folded_but_not_during_inference():
    product = "MatMul(float32[32,9000] 0.5, float32[9000,32] 0.25)"
    model = gir.parse(f"model onnx 18\ngraph(x: float32[1]) {{\nc = {product}\ny = Add(x, c)\nreturn y\n}}")
    assert model.graph.value("c").tensor is None
    gir.optimize(model)
    assert model.operator_counts() == {"Add": 1}


def test_quantizing_a_constant_is_folded_to_the_same_levels():
    model = gir.parse("""model tf
    graph(x: float32[5]) {
      q = QuantizeV2(float32[5] [-1, -0.3, 0, 0.5, 2], float32[] -1, float32[] 2) {T=quint8, mode="MIN_FIRST"}
      y = Add(x, Dequantize(q, q:1, q:2) {mode="MIN_FIRST"})
      return y
    }""")
    before, feeds = gir.to_message(model), {"x": np.zeros(5, np.float32)}
    gir.optimize(model)
    assert model.operator_counts() == {"Dequantize": 1, "Add": 1}
    np.testing.assert_array_equal(run(gir.to_message(model), feeds), run(before, feeds))
