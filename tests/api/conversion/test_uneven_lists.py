"""TensorArrays whose entries differ in shape, as ONNX's sequences."""

import numpy as np
import pytest
from referees import check_convert, random, tf_graph


def array(tf, size=0, **more):
    return tf.TensorArray(tf.float32, size, dynamic_size=not isinstance(size, tf.Tensor), infer_shape=False, **more)


def filled(tf, x, items, index=lambda time, items: time):
    def body(time, items):
        return time + 1, items.write(index(time, items), x[: time + 1] * 2)

    return tf.while_loop(lambda time, _: time < tf.shape(x)[0], body, (0, items))[1]


def chosen(tf, x):
    def body(time, items):
        return time + 1, tf.cond(x[time, 0] > 0, lambda: items.write(items.size(), x[time:]), lambda: items)

    first = 0, array(tf, element_shape=[None, 3])
    return tf.while_loop(lambda time, _: time < tf.shape(x)[0], body, first)[1].concat()


PROGRAMS = {
    "in line": lambda tf, x: array(tf).write(0, x).write(1, x[:1] * 2).write(0, x[1:]).concat(),
    "reserved": lambda tf, x: filled(tf, x, array(tf, tf.shape(x)[0])).concat(),
    "growing": lambda tf, x: filled(tf, x, array(tf)).concat(),
    "reversed": lambda tf, x: filled(tf, x, array(tf, tf.shape(x)[0]), lambda t, items: items.size() - 1 - t).concat(),
    "read": lambda tf, x: filled(tf, x, array(tf)).read(tf.shape(x)[0] // 2),
    "gathered": lambda tf, x: filled(tf, x, array(tf)).gather([0, 0]),
    "chosen": chosen,
    "split": lambda tf, x: array(tf, 2).split(x, [1, tf.shape(x)[0] - 1]).write(0, x).concat(),
    "scattered": lambda tf, x: array(tf).scatter([0, 1], tf.stack([x, -x])).write(2, x[:1]).concat(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_uneven_entries(name):
    graph = tf_graph(PROGRAMS[name], x=(np.float32, (None, 3)))
    check_convert(graph, {"x": random(4, 3)}, {"x": -abs(random(1, 3))})
