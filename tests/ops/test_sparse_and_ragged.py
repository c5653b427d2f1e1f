"""Sparse and ragged tensors, segments and greedy decoding, with free sizes, empty rows and empty batches."""

import numpy as np
import onnx
import onnxruntime
import pytest
from referees import assert_same, check_meaning, output_names, random, runner, tensorflow, tf_graph

import gir

FULL = np.float32([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 0, 0], [1, -4, 2, 5], [0, 0, 0, 0]])
MATRICES = [FULL, FULL[:, :2] * 0, FULL[3:4, 1:], FULL[:0]]
TABLE = random(7, 3)


def check(build, *feed_sets, opset=18):
    """Every size is free. The evaluators and ONNX Runtime, with its optimizer and without, agree with TensorFlow."""
    graph = tf_graph(build, **{name: (x.dtype, [None] * x.ndim) for name, x in feed_sets[0].items()})
    outputs = output_names(graph)
    converted = gir.to_message(gir.convert(gir.load(graph), "onnx", outputs=outputs, opset=opset))
    onnx.checker.check_model(converted, full_check=True)
    original, taken = runner(graph), {value.name for value in converted.graph.input}
    results = [runner(converted, [f"{name}:0" for name in outputs], optimizing) for optimizing in (False, True)]
    for feeds in feed_sets:
        for result in results:
            assert_same(result({f"{k}:0": x for k, x in feeds.items() if f"{k}:0" in taken}), original(feeds))
        check_meaning(graph, feeds)
    return converted


def parts(*tensors):
    """As one flat list of tensors."""
    return tensorflow().nest.flatten(tensors, expand_composites=True)


def sparse(tf, x):
    indices = tf.where(tf.not_equal(x, 0))
    return tf.SparseTensor(indices, tf.gather_nd(x, indices), tf.shape(x, out_type=tf.int64))


def backwards(tf, s):
    return tf.SparseTensor(s.indices[::-1], s.values[::-1], s.dense_shape)


def as_ids(tf, s):
    return s.with_values(tf.cast(s.values, tf.int64))


def cube(tf, x):
    return sparse(tf, tf.stack([x, -x[::-1]], 1))


def fill_rows(tf, s):
    return tf.raw_ops.SparseFillEmptyRows(
        indices=s.indices, values=s.values, dense_shape=s.dense_shape, default_value=9.0
    )


def count(tf, s, weights=(), **options):
    given = {"indices": s.indices, "values": tf.abs(as_ids(tf, s).values), "dense_shape": s.dense_shape}
    return tf.raw_ops.SparseBincount(
        **given, size=tf.cast(4, tf.int64), weights=tf.cast(weights, tf.float32), **options
    )


def embed(tf, s, combiner, weighted=False, shards=(TABLE,)):
    tables = [tf.constant(shard) for shard in shards]
    return tf.nn.safe_embedding_lookup_sparse(tables, as_ids(tf, s), s if weighted else None, combiner)


SPARSE = {
    "reshape": lambda tf, x, s: [
        tf.sparse.reshape(s, [-1]),
        tf.sparse.reshape(cube(tf, x), [2, -1, 1]),
        tf.sparse.reshape(s, tf.shape(x)[::-1]),
        tf.sparse.expand_dims(s, 1),
    ],
    "reorder": lambda tf, x, s: [tf.sparse.reorder(backwards(tf, cube(tf, x))), tf.sparse.transpose(s)],
    "fill rows": lambda tf, x, s: [fill_rows(tf, s), fill_rows(tf, backwards(tf, cube(tf, x)))],
    "slice": lambda tf, x, s: [tf.sparse.slice(s, [1, 1], [3, 2]), tf.sparse.slice(s, [3, 0], [9, 2**62])],
    "split": lambda tf, x, s: tf.sparse.split(sp_input=s, num_split=2, axis=-1),
    "concat": lambda tf, x, s: [tf.sparse.concat(axis, [s, sparse(tf, x - 1), s]) for axis in (0, -1)],
    "dense": lambda tf, x, s: [tf.sparse.to_dense(s, 7.0), tf.sparse.add(s, x)],
    "product": lambda tf, x, s: [
        tf.sparse.sparse_dense_matmul(s, x + 1, adjoint_a=True),
        tf.sparse.sparse_dense_matmul(backwards(tf, s), x + 1, adjoint_b=True),
    ],
    "with dense": lambda tf, x, s: [s * x[:, :1], s / (tf.reduce_sum(x, 0) + 9), s * 2.0],
    "with sparse": lambda tf, x, s: [
        tf.sparse.add(s, sparse(tf, x[::-1] - 2), threshold=2.5),
        tf.sparse.maximum(s, sparse(tf, x[::-1])),
        tf.sparse.minimum(s, sparse(tf, x[::-1])),
    ],
    "reduce": lambda tf, x, s: [
        tf.sparse.reduce_sum(s),
        tf.sparse.reduce_sum(cube(tf, x), [1], keepdims=True),
        tf.sparse.reduce_max(cube(tf, x), [-1]),
    ],
    "reduce to sparse": lambda tf, x, s: [
        tf.sparse.reduce_sum_sparse(cube(tf, x), [0], keepdims=True),
        tf.sparse.reduce_max_sparse(cube(tf, x), [1]),
    ],
    "softmax": lambda tf, x, s: tf.sparse.softmax(backwards(tf, cube(tf, x))).values,
    "count": lambda tf, x, s: [
        count(tf, s),
        count(tf, s, s.values),
        count(tf, s, s.values[:0], binary_output=True),
        count(tf, tf.sparse.reshape(s, [-1])),
    ],
    "embed": lambda tf, x, s: [embed(tf, s, "sum"), embed(tf, s, "sqrtn"), embed(tf, cube(tf, x), "mean")],
    "embed with weights": lambda tf, x, s: embed(tf, s, "sqrtn", weighted=True),
    "embed from shards": lambda tf, x, s: embed(tf, s, "mean", shards=np.array_split(TABLE, 3)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_operators(name):
    check(lambda tf, x: parts(SPARSE[name](tf, x, sparse(tf, x))), *({"x": x} for x in MATRICES))


def rows(tf, x):
    return tf.ragged.boolean_mask(x, tf.not_equal(x, 0))


def by_row_ids(tf, r):
    return tf.RaggedTensor.from_value_rowids(r.values, r.value_rowids(), r.nrows(), validate=False)


def nested(tf, r):
    """Two ragged axes, and then a dense one."""
    pairs = r.with_values(tf.stack([r.values, -r.values], 1))
    return tf.RaggedTensor.from_row_lengths(pairs, [r.nrows() // 2, 0, r.nrows() - r.nrows() // 2], validate=False)


def count_rows(tf, r, weights):
    values = tf.cast(tf.abs(r.values), tf.int32)
    return tf.raw_ops.RaggedBincount(splits=r.row_splits, values=values, size=4, weights=weights)


RAGGED = {
    "dense": lambda tf, r: [
        r.to_tensor(),
        by_row_ids(tf, r).to_tensor(-1.0),
        r.with_row_splits_dtype(tf.int32).to_tensor(),
    ],
    "dense and cut": lambda tf, r: [
        r.to_tensor(shape=[None, 2]),
        by_row_ids(tf, r).to_tensor(shape=[3, 6]),
        r.to_tensor(shape=tf.stack([r.nrows() - 1, 1])),
    ],
    "dense and nested": lambda tf, r: [
        nested(tf, r).to_tensor([7.0, 8.0]),
        nested(tf, by_row_ids(tf, r)).to_tensor(shape=[2, None, 3, 2]),
        by_row_ids(tf, nested(tf, r)).to_tensor(),
    ],
    "sparse": lambda tf, r: [r.to_sparse(), nested(tf, r).to_sparse(), tf.RaggedTensor.from_sparse(r.to_sparse())],
    "gather": lambda tf, r: [
        tf.gather(r, tf.range(r.nrows())[::-1] // 2),
        tf.gather(nested(tf, r), [[2, 1, 0], [0, 0, 2]]),
        tf.gather(nested(tf, r), 2),
    ],
    "range": lambda tf, r: [
        tf.ragged.range(r.row_lengths()),
        tf.ragged.range(tf.cast(r.values, tf.int32), 1, -2, row_splits_dtype=tf.int32),
        tf.ragged.range(0.5, r.values, r.values / 4),
        tf.ragged.range(r.nrows()),
    ],
    "reduce": lambda tf, r: [tf.reduce_sum(r, 1), tf.reduce_max(r, 1), tf.reduce_mean(r, 0)],
    "rearrange": lambda tf, r: [r[:, :2], tf.concat([r, r], 1)],
    "count": lambda tf, r: [count_rows(tf, r, r.values), count_rows(tf, r, r.values[:0])],
    "fill rows": lambda tf, r: tf.raw_ops.RaggedFillEmptyRows(
        value_rowids=r.value_rowids(), values=r.values, nrows=r.nrows() + 1, default_value=9.0
    ),
}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_operators(name):
    check(lambda tf, x: parts(RAGGED[name](tf, rows(tf, x))), *({"x": x} for x in MATRICES))


def segments(tf, x, ids):
    picks = tf.range(tf.size(ids))[::-1] // 2
    picking = (tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n)
    plain = (tf.segment_sum, tf.segment_mean, tf.segment_max, tf.segment_min, tf.segment_prod)
    return [
        *(reduce(x, picks, ids, num_segments=count) for reduce in picking for count in (None, 6)),
        *(reduce(x, ids) for reduce in plain),
        tf.unsorted_segment_sum(x, 2 - ids, 4),
        tf.tensor_scatter_nd_add(tf.ones([6, 2]), tf.stack([ids, ids % 2], 1), x[:, 0]),
        *tf.dynamic_partition(x, ids % 3, 3),
    ]


@pytest.mark.parametrize("opset", [13, 18])
def test_segments(opset):
    check(
        segments,
        {"x": random(5, 2), "ids": np.int32([1, 1, 1, 3, 4])},
        {"x": random(0, 2), "ids": np.int32([])},
        opset=opset,
    )


def test_the_largest_of_a_segment_may_be_infinite():
    def extremes(tf, x):
        return [tf.segment_max(x, [0, 2]), tf.segment_min(-x, [0, 2]), tf.sparse.reduce_max(sparse(tf, x), 1)]

    check(extremes, {"x": np.float32([[-np.inf, 0], [1, -np.inf]])})


def test_counting_into_a_sparse_tensor():
    def count_all(tf, x):
        ids, weights = tf.cast(tf.abs(x), tf.int64), rows(tf, x)
        return parts(
            tf.sparse.bincount(ids, x, axis=-1),
            tf.sparse.bincount(ids[-2:][0], minlength=4),
            tf.sparse.bincount(rows(tf, ids), weights, axis=-1, maxlength=3),
            tf.sparse.bincount(sparse(tf, ids), axis=-1, binary_output=True),
        )

    check(count_all, *({"x": x} for x in MATRICES[:-1]))


def test_searching():
    def search(tf, ordered, x):
        return [tf.searchsorted(ordered, x), tf.searchsorted(ordered, x, "right", tf.int64)]

    check(search, {"ordered": np.sort(FULL), "x": FULL[::-1]}, {"ordered": FULL[:, :0], "x": FULL})


@pytest.mark.parametrize(("merges", "blank"), [(True, -1), (False, 0), (True, -3)])
def test_greedy_decoding(merges, blank):
    def decode(tf, x, lengths):
        return parts(tf.nn.ctc_greedy_decoder(x, lengths, merges, blank))

    tied = np.round(random(12, 4, 3))
    feeds = [(tied, [12, 0, 5, 1]), (tied * 0, [0, 0, 0, 0]), (tied[:1, :1], [1])]
    check(decode, *({"x": x, "lengths": np.int32(lengths)} for x, lengths in feeds))


@pytest.mark.parametrize("by_coordinates", [False, True])
def test_no_update_is_lost_on_several_threads(by_coordinates):
    def total(tf, x, ids):
        return (
            tf.scatter_nd(tf.stack([ids, ids], 1), x, [3, 3, 64])
            if by_coordinates
            else tf.unsorted_segment_sum(x, ids, 3)
        )

    feeds = {"x": np.ones((20_000, 64), np.float32), "ids": np.arange(20_000, dtype=np.int32) % 3}
    graph = tf_graph(total, **feeds)
    model = gir.convert(gir.load(graph), "onnx", outputs=["y"])
    assert "ScatterND" not in model.operator_counts()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(gir.to_message(model).SerializeToString(), options)
    assert_same(session.run(None, {f"{name}:0": x for name, x in feeds.items()}), runner(graph)(feeds))
