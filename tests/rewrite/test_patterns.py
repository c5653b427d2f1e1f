import numpy as np
import pytest
from referees import check_optimize, onnx_model, random, tf_graph

import gir
from gir.errors import RewriteError
from gir.ops.elementwise import Add, Elementwise, Mul, Sub, Tanh
from gir.ops.shapes import Transpose
from gir.rewrite.patterns import Search, Trait, const, wildcard
from gir.rewrite.rules import Rule


def matches(pattern, body, **initializers):
    graph = gir.load(onnx_model(f"g (float[2,2] a, float[2,2] b) => (float[2,2] y) {{ {body} }}", **initializers)).graph
    found = pattern.match(graph.value("y"), {})
    return [{name: value.name for name, value in bound.items() if isinstance(name, str)} for bound in found]


def test_commutative_operators_match_either_way():
    assert matches(Add.of("x", Tanh.of("z")), "t = Tanh(a)\n y = Add(t, b)") == [{"x": "b", "z": "a"}]
    assert matches(Sub.of("x", Tanh.of("z")), "t = Tanh(a)\n y = Sub(t, b)") == []


def test_one_name_is_one_value():
    assert matches(Sub.of("x", "x"), "y = Sub(a, a)") == [{"x": "a"}]
    assert matches(Sub.of("x", "x"), "y = Sub(a, b)") == []
    assert matches(Sub.of("_", "_"), "y = Sub(a, b)") == [{}]


def test_alternatives_base_classes_and_parameters():
    assert matches(Add.of("x", "_") | Tanh.of("z"), "y = Tanh(a)") == [{"z": "a"}]
    assert matches(Elementwise.of("x", ...), "y = Sub(b, a)") == [{"x": "b"}]
    assert matches(Transpose.of("x", perm=(1, 0)), "y = Transpose(a)") == [{"x": "a"}]
    assert matches(Transpose.of("x", perm=(0, 1)), "y = Transpose(a)") == []


def test_constants_and_numbers():
    assert matches(Sub.of("x", const("c")), "y = Sub(a, k)", k=random(2)) == [{"x": "a", "c": "k"}]
    assert matches(Sub.of("x", 0.1), "y = Sub(a, k)", k=np.float32(0.1)) == [{"x": "a"}]
    assert matches(Sub.of("x", 1), "y = Sub(a, k)", k=np.float32(1 + 2**-23)) == []


def test_guards():
    shared = "t = Tanh(a)\n y = Sub(t, t)"
    assert matches(Sub.of(Tanh.of("x").used_once(), "_"), shared) == []
    assert matches(Tanh.of(wildcard("x").where(lambda value: value.rank == 2)), "y = Tanh(a)") == [{"x": "a"}]
    assert matches(Tanh.of(wildcard("x").where(lambda value: value.rank == 3)), "y = Tanh(a)") == []


def test_a_guard_that_declines_rules_out_only_its_own_match():
    pattern = Add.of("x", wildcard("one").where(lambda value: value.item() == 1))
    assert matches(pattern, "y = Add(k, a)", k=np.float32(1)) == [{"x": "a", "one": "k"}]


@pytest.mark.parametrize(
    ("narrowing", "expected"),
    [
        ({}, {"a", "k", "n", "s", "t", "y"}),
        ({"op": Elementwise}, {"n", "t"}),
        ({"needs": Trait.CONSTANT, "op": Elementwise}, {"n"}),
        ({"needs": Trait.SIZES}, {"s", "y"}),
        ({"needs": Trait.PINS}, {"y"}),
        ({"needs": Trait.CONTROLS}, set()),
    ],
)
def test_a_search_sees_only_the_nodes_that_it_asks_for(narrowing, expected):
    body = "n = Neg(k)\n t = Add(a, n)\n s = Shape(t)\n y = Expand(t, s)"
    model, seen = gir.load(onnx_model(f"g (float[N] a) => (float[N] y) {{ {body} }}", k=random(1))), set()
    search = Search(lambda node, memory: seen.add(node.output.name), **narrowing)
    gir.Context(model, gir.Options()).rewrite(Rule(search, lambda b: None))
    assert seen == expected


@pytest.mark.parametrize("dialect", ["tf", "onnx"])
def test_one_rule_serves_both_formats(dialect):
    @gir.rule(Add.of("x", "x"), default=False)
    def double_by_product(b, x):
        return b(Mul, x, 2.0)

    x = random(3)
    onnx_text = "g (float[3] x) => (float[3] y) { y = Add(x, x) }"
    message = tf_graph(lambda tf, x: x + x, x=x) if dialect == "tf" else onnx_model(onnx_text)
    assert check_optimize(message, {"x": x}, passes=["double_by_product", "remove_passthrough"]) == {"Mul": 1}


def test_rules_that_undo_each_other_are_named():
    def swap(b, x, z):
        return b(Sub, z, x)

    model = gir.load(onnx_model("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"))
    with pytest.raises(RewriteError, match="swap keep firing"):
        gir.Context(model, gir.Options()).rewrite(Rule(Sub.of("x", "z"), swap))
