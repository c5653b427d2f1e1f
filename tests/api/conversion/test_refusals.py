"""A refusal names the cause and no more, in the user's words, with flags that get past it."""

import re
import shlex

import numpy as np
import onnx
import pytest
from referees import assert_same, onnx_model, random, run, tf_graph

import gir
from gir.cli.main import run_command

TEXTS = (object, [None])
WORDS = np.array(["a", "b"], object)


def refusal(message, format="onnx", **options):
    with pytest.raises(gir.GirError) as caught:
        gir.convert(gir.load(message), format, **options)
    assert not re.search("neutral|the target", str(caught.value))
    return str(caught.value)


def causes(text):
    return re.findall(r"^  (\w+) \(node", text, re.MULTILINE)


def parsed(tf, x):
    features = tf.io.parse_example(x, {"a": tf.io.FixedLenFeature([3], tf.float32), "b": tf.io.VarLenFeature(tf.int64)})
    return tf.nn.softmax(features["a"], axis=0), features["b"].values + 1


@pytest.mark.parametrize(
    ("build", "cause", "deed"),
    [
        (lambda tf, x: tf.gather(random(5, 2), tf.strings.to_hash_bucket_fast(x, 5)), "StringToHashBucketFast", "hash"),
        (lambda tf, x: tf.reduce_max(tf.string_split(x).indices, 0), "StringSplit", "split text"),
        (parsed, "ParseExampleV2", "parse tf.Example"),
        (lambda tf, x: tf.image.resize([tf.image.decode_jpeg(x[0], 3)], [4, 4]), "DecodeJpeg", "decode images"),
    ],
)
def test_the_cut_that_a_refusal_gives_leaves_the_cause_out(build, cause, deed, tmp_path):
    message = tf_graph(build, x=TEXTS)
    outputs = [node.name for node in message.node if re.fullmatch(r"y(_\d)?", node.name)]
    text = refusal(message, outputs=outputs)
    assert causes(text) == [cause] and f"only TensorFlow can {deed}" in text
    source, result = tmp_path / "model.pb", tmp_path / "model.onnx"
    source.write_bytes(message.SerializeToString())
    flags = shlex.split(re.search("the part after them: (.*)", text)[1])
    assert not run_command(
        "convert", "gir convert", [str(source), "-o", str(result), "--outputs", ",".join(outputs), *flags]
    )
    onnx.checker.check_model(result, full_check=True)


def test_what_fails_only_behind_an_unknown_operator_is_not_blamed():
    body = "u = local.Mystery(x) t = Transpose(u) n = LayerNormalization(t, w) f = Flatten(n) y = local.Other(f)"
    message = onnx_model(f"g (float[2,3] x) => (float[] y) {{ {body} }}", w=random(2))
    assert causes(refusal(message, "graphdef")) == ["Mystery", "Other"]


def compared():
    return tf_graph(lambda tf, x: tf.equal(x, "a"), x=TEXTS)


def test_the_lowest_opset_that_will_do_is_taken():
    with pytest.warns(gir.Note, match="opset 19, the lowest that can express this model's Equal"):
        result = gir.convert(gir.load(compared()), "onnx")
    assert result.opsets[""] == 19
    assert_same(run(gir.to_message(result), {"x:0": WORDS}), run(compared(), {"x": WORDS}))


def test_an_opset_that_was_asked_for_is_not_raised():
    text = refusal(compared(), opset=17)
    assert "ONNX cannot compute it on string in opset 17" in text and "--opset 19 can" in text


def test_what_a_later_opset_has_is_not_among_the_causes():
    message = tf_graph(lambda tf, x: (tf.equal(x, "a"), tf.strings.to_hash_bucket_fast(x, 5)), x=TEXTS)
    assert causes(refusal(message)) == ["StringToHashBucketFast"]
