"""What a TFLite model keeps between calls: variables, tables and the state of its fused layers."""

import litert
import numpy as np
import pytest
import referees
from litert import levels
from litert import weights as w

import gir

HANDLE = 'VAR_HANDLE() {shared_name="%s", output_dtypes=[resource]}'
SETUP = f"""function setup() {{ total = {HANDLE % "total"}\n gain = {HANDLE % "gain"}
    ^"" = ASSIGN_VARIABLE(total, float32[2] [1, 2])\n ^"" = ASSIGN_VARIABLE(gain, float32[2] [3, 4]) }}\n"""


def with_variables(body, outputs="y", rest=""):
    start = f'^"" = CALL_ONCE() {{init=@setup}}\n total = {HANDLE % "total"}\n gain = {HANDLE % "gain"}\n'
    return gir.to_bytes(litert.parse("x: float32[2]", start + body, outputs, SETUP + rest))


def read(name):
    return f"{name}_now: float32[2] = READ_VARIABLE({name}) {{_tensors=[{{shape=[2]}}], output_dtypes=[float32]}}\n"


RUNNING_TOTAL = (
    read("total")
    + read("gain")
    + """z = MUL(x, gain_now)\n y = NEG(total_now)\n more = ADD(total_now, z)\n ^"" = ASSIGN_VARIABLE(total, more)"""
)


def on_calls(content, calls):
    call = litert.caller(content)
    return [call({"x": x})[0] for x in calls]


def with_state_fed_back(content, format, calls, **options):
    """The first output of each call."""
    state = gir.optimize(gir.load(content), expose_state=True, **options, target_format="onnx").state
    if format == "tflite":
        gir.optimize(model := gir.load(content), expose_state=True, **options)
        run = litert.caller(gir.to_bytes(model))
    else:
        run = referees.runner(gir.to_message(gir.convert(gir.load(content), format, expose_state=True, **options)))
    feeds, found = {each.input: each.initial for each in state}, []
    for x in calls:
        results = run({"x": x, **feeds})
        found.append(results[0])
        feeds = dict(zip(feeds, results[-len(feeds) :], strict=True))
    return found


@pytest.mark.parametrize("format", ["onnx", "tflite"])
@pytest.mark.parametrize("options", [{}, {"outputs": ["y"]}], ids=str)
def test_a_variable_is_exposed_with_the_value_that_it_is_set_up_with(format, options):
    content, calls = with_variables(RUNNING_TOTAL, "y, z"), referees.random(3, 2)
    referees.assert_same(with_state_fed_back(content, format, calls, **options), on_calls(content, calls))
    with pytest.raises(gir.GirError, match="depend on the variable 'total', whose state lasts"):
        gir.convert(gir.load(content), "onnx", **options)


def test_a_cut_keeps_the_writes_to_what_it_reads_and_no_others():
    content, calls = with_variables(RUNNING_TOTAL, "y, z"), referees.random(3, 2)
    gir.optimize(model := gir.load(content), outputs=["y"])
    referees.assert_same(on_calls(gir.to_bytes(model), calls), on_calls(content, calls))
    stateless = gir.convert(gir.load(content), "onnx", outputs=["z"])
    assert stateless.operator_counts() == {"Mul": 1}
    assert gir.run(stateless, {"x": np.float32([1, 2])})["z"].tolist() == [3, 8]


def test_composed_models_keep_their_variables_apart():
    content, calls = with_variables(RUNNING_TOTAL), referees.random(3, 2)
    with pytest.warns(gir.Note):
        call = litert.caller(gir.to_bytes(gir.compose(gir.load(content), gir.load(content), {"y": "x"})))
    referees.assert_same([call({"x": x})[0] for x in calls], on_calls(content, on_calls(content, calls)))


def test_a_variable_that_a_branch_writes_is_not_taken_for_a_constant():
    branches = f"""function yes(a: float32[2]) {{ gain = {HANDLE % "gain"}\n ^"" = ASSIGN_VARIABLE(gain, a)
        r = NEG(a) return r }} function no(a: float32[2]) {{ r = ABS(a) return r }}"""
    body = "y = MUL(x, gain_now)\n c = GREATER(SUM(x, int32[1] 0), float32[] 0)\n"
    body += "z: float32[2] = IF(c, x) {then_branch=@yes, else_branch=@no, output_dtypes=[float32]}"
    content = with_variables(read("gain") + body, "y", branches)
    for options in ({}, {"expose_state": True}, {"outputs": ["y"]}):
        with pytest.raises(gir.GirError, match="cannot follow what the subgraphs of the IF"):
            gir.convert(gir.load(content), "onnx", **options)


def state(*names, shape=(2, 5)):
    return "".join(f"{name} = Variable() {{_tensors=[{{shape={list(shape)}, is_variable=true}}]}}\n" for name in names)


def gates(*shape):
    return ", ".join(w(*shape, scale=0.3 * gate - 0.5) for gate in range(4))


TANH = 'fused_activation_function="TANH"'
CELL = f"{gates(5, 4)}, {gates(5, 5)}, _, _, _, {gates(5)}, _, _"
PLAIN = f"{w(5, 4)}, {w(5, 5)}, {w(5)}"
STEPS = [
    ((2, 4), state("h") + f"y = RNN(x, {PLAIN}, h) {{{TANH}}}"),
    ((2, 4), state("h", shape=(2, 18)) + f"y = SVDF(x, {w(6, 4)}, {w(6, 3)}, {w(3)}, h) {{rank=2}}"),
    ((2, 4), state("h", "c") + f"y = LSTM(x, {CELL}, h, c, _, _, _, _) {{{TANH}}}"),
    ((2, 1, 4), state("h", "c") + f"y = UNIDIRECTIONAL_SEQUENCE_LSTM(x, {CELL}, h, c) {{{TANH}, cell_clip=1.0}}"),
]
SEQUENCES = [
    ((2, 3, 4), state("h", "c") + f"y = UNIDIRECTIONAL_SEQUENCE_LSTM(x, {CELL}, h, c) {{{TANH}}}"),
    ((2, 3, 4), state("h", "c") + f"y = UNIDIRECTIONAL_SEQUENCE_LSTM(x, {CELL}, h, c) {{{TANH}, cell_clip=3.0}}"),
    (
        (3, 2, 4),
        state("h", "g") + f"y = BIDIRECTIONAL_SEQUENCE_RNN(x, {PLAIN}, h, {PLAIN}, g, _, _, _) "
        f"{{{TANH}, time_major=true, merge_outputs=true}}",
    ),
]


def layer(shape, body):
    return gir.to_bytes(litert.parse(f"x: float32{list(shape)}", body)), referees.random(4, *shape)


@pytest.mark.parametrize("format", ["onnx", "tflite"])
@pytest.mark.parametrize("case", range(len(STEPS + SEQUENCES)))
def test_a_layer_s_state_is_exposed(case, format):
    content, calls = layer(*(STEPS + SEQUENCES)[case])
    referees.assert_same(with_state_fed_back(content, format, calls), on_calls(content, calls), 1e-4)


@pytest.mark.parametrize("case", range(len(STEPS)))
def test_a_layer_that_takes_a_step_a_call_needs_its_state(case):
    with pytest.raises(gir.GirError, match="lasts between calls; --expose-state"):
        gir.convert(gir.load(layer(*STEPS[case])[0]), "onnx")


def test_a_layer_that_takes_a_whole_sequence_starts_it_from_zeros():
    content, calls = layer(*SEQUENCES[0])
    with pytest.warns(gir.Note, match="from zeros.*--expose-state"):
        run = referees.runner(gir.to_message(gir.convert(gir.load(content), "onnx")))
    referees.assert_same([run({"x": x})[0] for x in calls], [litert.run(content, [x])[0] for x in calls])


@pytest.mark.parametrize("first", [0, 0.5])
def test_states_that_are_widened_from_one_constant_stay_apart(first):
    noted = "{_tensors=[{shape=[2,5], is_variable=true}]}"
    body = f"half = float16[2,5] {first}\n h = DEQUANTIZE(half) {noted}\n c = DEQUANTIZE(half) {noted}\n"
    body += f"y = UNIDIRECTIONAL_SEQUENCE_LSTM(NEG(NEG(x)), {CELL}, h, c) {{{TANH}, output_dtypes=[float32]}}"
    content, calls = layer((2, 3, 4), body)
    gir.optimize(model := gir.load(content))
    assert model.operator_counts() == {"DEQUANTIZE": 2, "UNIDIRECTIONAL_SEQUENCE_LSTM": 1}
    referees.assert_same(on_calls(gir.to_bytes(model), calls), on_calls(content, calls))
    if first:
        with pytest.raises(gir.GirError, match="does not start as zeros"):
            gir.convert(model, "onnx")
    else:
        referees.assert_same(with_state_fed_back(content, "onnx", calls), on_calls(content, calls), 1e-4)


def test_an_integer_layer_s_state_stays_an_integer():
    data, kept = levels(0.02), levels(2**-12)
    given = f"[{data}, {levels(0.01)}, {levels(2**-14)}, {levels(2**-26)}, {kept}]"
    operands = f"{w(6, 4, dtype='int8', scale=40)}, {w(6, 3, dtype='int16', scale=8000)}, int32[3] 0"
    body = f"""h = Variable() {{_tensors=[{{shape=[2,18], type=int16, is_variable=true}}],
            output_quantization=[{kept}]}}
        y = SVDF(x, {operands}, h) {{rank=2, fused_activation_function="RELU", input_quantization={given},
            output_quantization=[{levels(0.02)}], output_dtypes=[int8]}}"""
    content = gir.to_bytes(litert.parse("x: int8[2,4]", body))
    calls = (referees.random(4, 2, 4) * 30).astype(np.int8)
    np.testing.assert_allclose(np.int32(with_state_fed_back(content, "onnx", calls)), on_calls(content, calls), atol=1)
    with pytest.raises(gir.GirError, match="only its own kernel"):
        gir.optimize(gir.load(content), expose_state=True)


def test_a_table_that_is_filled_once():
    table = "table = HASHTABLE() {table_id=3, key_dtype=int64, value_dtype=string, output_dtypes=[resource], "
    table += "_tensors=[{shape=[1], type=resource}]}\n"
    body = f"""^"" = CALL_ONCE() {{init=@setup}}\n {table} y = HASHTABLE_FIND(table, x, string[1] ["none"])
        n = HASHTABLE_SIZE(table)"""
    setup = f'function setup() {{ {table} ^"" = HASHTABLE_IMPORT(table, int64[2] [4, 7], string[2] ["a", "b"]) }}'
    content, keys = gir.to_bytes(litert.parse("x: int64[3]", body, "y, n", setup)), np.array([7, 1, 4])
    words, count = referees.run(gir.to_message(gir.convert(gir.load(content), "onnx")), {"x": keys})
    wanted = litert.run(content, [keys])
    assert [word.encode() for word in words] == wanted[0].tolist() and count.tolist() == wanted[1].tolist()
    gir.optimize(cut := gir.load(content), outputs=["y"])
    assert litert.run(cut, [keys])[0].tolist() == [b"b", b"none", b"a"]
