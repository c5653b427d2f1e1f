"""TensorFlow's branches, loops and lists, in both their forms: their meaning, their rules, and their way to ONNX."""

import contextlib

import numpy as np
import pytest
from referees import assert_same, check_convert, check_optimize, output_names, random, run, tensorflow, tf_graph

import gir
from gir.evaluate import interpreter
from gir.ir.traversal import ancestors

X = random(4, 3)
FEEDS = [
    {"x": X, "p": np.array(True), "k": np.array(3, np.int32)},
    {"x": X[:2], "p": np.array(False), "k": np.array(1, np.int32)},
]
W = random(3, 3)


@contextlib.contextmanager
def version(number):
    tf = tensorflow()
    (tf.disable_control_flow_v2 if number == 1 else tf.enable_control_flow_v2)()
    try:
        yield
    finally:
        tf.enable_control_flow_v2()


def graph(build, number=2):
    with version(number):
        return tf_graph(build, x=(np.float32, (None, 3)), p=(bool, ()), k=(np.int32, ()))


def converted(message):
    read = {name for node in message.node for name in node.input}
    return check_convert(message, *({name: feeds[name] for name in feeds.keys() & read} for feeds in FEEDS))


def two_shapes(tf, x, p, k):
    return tf.cond(p, lambda: (tf.concat([x, x], 0), k), lambda: (-x, tf.constant(7)))


def nested_conds(tf, x, p, k):
    def inner():
        shared = tf.sin(x)
        return tf.cond(k > 2, lambda: (shared * 2, shared + 1), lambda: (x, shared))

    a, b = tf.cond(p, inner, lambda: (x + 1, tf.ones_like(x)))
    return tf.cond(p, lambda: a * b, lambda: a - b)


def case(tf, x, p, k):
    return tf.switch_case(k, [lambda: x, lambda: x * 2, lambda: tf.exp(x)])


def growing(tf, x, p, k):
    invariants = tf.TensorShape([]), tf.TensorShape([None, 3])
    return tf.while_loop(lambda i, v: i < k, lambda i, v: (i + 1, tf.concat([v, x], 0)), (0, x), invariants)


def until_large(tf, x, p, k):
    return tf.while_loop(lambda v: tf.reduce_max(tf.abs(v)) < 50, lambda v: v * 3, [x], maximum_iterations=k)


def cond_in_loops(tf, x, p, k):
    def outer(i, u):
        def inner(j, v):
            return j + 1, tf.cond(p, lambda: v + x, lambda: v * u)

        return i + 1, tf.while_loop(lambda j, v: j <= i, inner, (0, u))[1]

    return tf.cond(k > 0, lambda: tf.while_loop(lambda i, u: i < k, outer, (0, x))[1], lambda: x)


def scan(tf, x, p, k):
    return tf.scan(lambda state, row: tf.tanh(tf.linalg.matvec(W, state) + row), x, tf.zeros(3))


def scan_backward(tf, x, p, k):
    return tf.scan(lambda state, row: state + row, x, reverse=True)


def partly_filled(tf, x, p, k):
    array = tf.TensorArray(tf.float32, 5, element_shape=(3,))
    return tf.while_loop(lambda i, a: i < k, lambda i, a: (i + 1, a.write(i, x[i])), (0, array))[1].stack()


def appended(tf, x, p, k):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    _, array = tf.while_loop(
        lambda i, a: i < k, lambda i, a: (i + 1, a.write(i, x * tf.cast(i, tf.float32))), (0, array)
    )
    return array.stack(), array.size()


def read_back(tf, x, p, k):
    array = tf.TensorArray(tf.float32, k + 1, clear_after_read=False).write(0, tf.reshape(x[:2], (2, 3)))
    _, array = tf.while_loop(lambda i, a: i < k, lambda i, a: (i + 1, a.write(i + 1, a.read(i) @ W)), (0, array))
    return array.gather([1, 0]), array.concat()


def scattered(tf, x, p, k):
    return tf.TensorArray(tf.float32, 4, element_shape=(3,)).scatter([3, 1], x[:2]).write(0, x[0] * 2).stack()


def filled_and_copied(tf, x, p, k):
    def body(i, array, _):
        written = array.write(i, x[i])
        return i + 1, written, written

    empty = tf.TensorArray(tf.float32, 4, element_shape=(3,))
    return [array.stack() for array in tf.while_loop(lambda i, *_: i < k, body, (0, empty, empty))[1:]]


def constant_rows(tf, x, p, k):
    return tf.TensorArray(tf.float32, 3).unstack(W).read(1) * x + tf.TensorArray(tf.float32, 1).write(0, W[0]).read(0)


def shared_loop(tf, x, p, k):
    summed = tf.function(lambda v: tf.scan(tf.add, v), input_signature=[tf.TensorSpec((None, 3))])
    return summed(x) * summed(-x)


def pushed_and_popped(tf, x, p, k):
    ops = tf.raw_ops
    items = ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=tf.float32)
    for item in (x, x * 2, x * 3):
        items = ops.TensorListPushBack(input_handle=items, tensor=item)
    items, last = ops.TensorListPopBack(input_handle=items, element_shape=-1, element_dtype=tf.float32)
    return last, ops.TensorListStack(input_handle=items, element_shape=-1, element_dtype=tf.float32)


BOTH = [two_shapes, nested_conds, growing, until_large, cond_in_loops]
BOTH += [scan, scan_backward, partly_filled, appended, read_back, scattered, constant_rows]
CASES = [(build, number) for build in BOTH for number in (1, 2)] + [
    (case, 2),
    (shared_loop, 2),
    (filled_and_copied, 2),
    (pushed_and_popped, 2),
]


@pytest.mark.parametrize(("build", "number"), CASES)
def test_meaning_rules_and_conversion(build, number):
    message = graph(build, number)
    loaded = gir.load(message).graph
    fetches = [loaded.value(name) for name in output_names(message)]
    for feeds in FEEDS:
        assert_same(
            interpreter.run(loaded, {loaded.value(k): v for k, v in feeds.items()}, fetches), run(message, feeds)
        )
    check_optimize(message, *FEEDS, inputs=["x", "p", "k"])
    if number == 1:
        left = check_optimize(message, *FEEDS, passes=["raise_control_flow"])
        assert not [op for op in left if op in ("Switch", "Merge", "Enter") or op.startswith("TensorArray")]
    converted(message)


@pytest.mark.parametrize("number", [1, 2])
def test_a_list_filled_in_order_is_a_scan_output(number):
    left = converted(graph(scan, number))
    assert left["Loop"] == 1 and not {"ScatterND", "Pad", "Less"} & left.keys()


def test_a_list_of_several_shapes_is_a_sequence():
    def build(tf, x, p, k):
        array = tf.TensorArray(tf.float32, k, infer_shape=False)
        return tf.while_loop(lambda i, a: i < k, lambda i, a: (i + 1, a.write(i, x[: i + 1])), (0, array))[1].concat()

    assert "ConcatFromSequence" in converted(graph(build))


@pytest.mark.parametrize("number", [1, 2])
def test_a_branch_on_a_constant_collapses(number):
    def build(tf, x, p, k):
        training = tf.constant(False)

        def inner():
            return tf.cond(training, lambda: tf.nn.dropout(x, rate=0.5), lambda: tf.cos(x))

        first = tf.cond(training, lambda: growing(tf, x, p, k)[1], lambda: tf.sin(x))
        return first + tf.cond(p, inner, lambda: x)

    left = check_optimize(graph(build, number), *FEEDS, inputs=["x", "p", "k"])
    steering = {"Switch": 1, "Merge": 1} if number == 1 else {"If": 1}
    left = {op.removeprefix("Stateless"): count for op, count in left.items() if op != "Identity"}
    assert left == {"Sin": 1, "Cos": 1, "AddV2": 1, **steering}


def test_a_fed_predicate_is_not_a_constant():
    message = graph(lambda tf, x, p, k: tf.cond(tf.constant(True, name="flag"), lambda: x, lambda: -x), 1)
    assert check_optimize(message, {"x": X, "flag": False}, inputs=["x", "flag"])["Neg"] == 1


def test_constants_enter_bodies_and_dead_values_leave():
    def build(tf, x, p, k):
        two = tf.constant(2.0)

        def body(i, wanted, dead):
            return i + 1, wanted * tf.sqrt(two), tf.sin(dead)

        return tf.while_loop(lambda i, *_: i < k, body, (0, x, x))[1]

    left = check_optimize(graph(build), *FEEDS, inputs=["x", "p", "k"])
    assert left == {"StatelessWhile": 1, "Less": 1, "AddV2": 1, "Mul": 1, "Identity": 1}


def test_a_shared_function_is_not_specialized():
    def build(tf, x, p, k):
        scaled = tf.function(lambda v, s: tf.cond(p, lambda: v * s + tf.cast(tf.size(v), tf.float32), lambda: v))
        scaled = scaled.get_concrete_function(tf.TensorSpec((None, 3)), tf.TensorSpec(()))
        return scaled(tf.constant(W), tf.constant(2.0)), scaled(x, tf.constant(3.0))

    check_optimize(graph(build), *FEEDS, inputs=["x", "p", "k"])


def test_idle_control_edges_go():
    def build(tf, x, p, k):
        with tf.control_dependencies([tf.group(tf.sin(x), tf.no_op())]):
            return tf.identity_n([tf.cos(x), tf.exp(x)])[0]

    assert check_optimize(graph(build), {"x": X}) == {"Cos": 1}


def test_a_read_stays_before_a_write():
    def build(tf, x, p, k):
        ops = tf.raw_ops
        variable = ops.VarHandleOp(dtype=tf.float32, shape=None, shared_name="v")
        with tf.control_dependencies([ops.AssignVariableOp(resource=variable, value=x)]):
            before = ops.ReadVariableOp(resource=variable, dtype=tf.float32, name="before")
        with tf.control_dependencies([tf.group(tf.sin(before), tf.no_op())]):
            write = ops.AssignVariableOp(resource=variable, value=-x, name="write")
        with tf.control_dependencies([write]):
            return before + ops.ReadVariableOp(resource=variable, dtype=tf.float32)

    model = gir.load(graph(build))
    gir.optimize(model, outputs=["y"])
    assert model.graph.node("before") in ancestors([model.graph.node("write")])
    assert "NoOp" not in model.operator_counts()


def test_an_unused_read_leaves_with_its_identity_n():
    def build(tf, x, p, k):
        a, b = (tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=(), shared_name=name) for name in "ab")
        return tf.identity_n([tf.raw_ops.ReadVariableOp(resource=v, dtype=tf.float32) for v in (a, b)])[0] * x

    model = gir.load(graph(build))
    gir.optimize(model, outputs=["y"])
    assert model.operator_counts() == {"VarHandleOp": 1, "ReadVariableOp": 1, "Mul": 1}


@pytest.mark.parametrize("number", [1, 2])
def test_effects_outlive_dead_values_and_collapsed_branches(number):
    def build(tf, x, p, k):
        ops = tf.raw_ops
        total = ops.VarHandleOp(dtype=tf.float32, shape=(), shared_name="total")

        def add(amount):
            with tf.control_dependencies([ops.AssignAddVariableOp(resource=total, value=amount)]):
                return tf.identity(amount)

        def body(i, unread):
            added = tf.cond(tf.constant(True), lambda: add(unread), lambda: unread)
            with tf.control_dependencies([added]):
                return i + 1, added * 2

        with tf.control_dependencies([ops.AssignVariableOp(resource=total, value=tf.reduce_sum(x))]):
            count, _ = tf.while_loop(lambda i, _: i < k, body, (0, 1.0))
        with tf.control_dependencies([count]):
            return ops.ReadVariableOp(resource=total, dtype=tf.float32)

    left = check_optimize(graph(build, number), *FEEDS, inputs=["x", "p", "k"])
    assert left["AssignAddVariableOp"] == 1 and "If" not in left


def test_tensorflow_differentiates_an_optimized_cond():
    def build(tf, x, p, k):
        return tf.cond(p, lambda: (tf.sin(x) * tf.sqrt(4.0), -x), lambda: (x * x * x, x))[0]

    tf, model = tensorflow(), gir.load(graph(build))
    gir.optimize(model, outputs=["y"])
    with tf.Graph().as_default(), tf.Session() as session:
        x, y = tf.import_graph_def(gir.to_message(model), return_elements=["x:0", "y:0"], name="")
        second = tf.gradients(tf.gradients(y, x), x)
        assert_same(session.run(second, {x: X, "p:0": True}), [-2 * np.sin(X)])
        assert_same(session.run(second, {x: X, "p:0": False}), [6 * X])
