"""Graphs of many shapes for growth.py, each at any number of nodes, in gir's text form.

Each has an input `x` and an output `y`. Those in `SHAPES` are written in ONNX and converted to the other formats;
those in `TF_SHAPES` have what only TensorFlow has.
"""

import math
from collections.abc import Callable, Iterable

Shape = Callable[[int], str]
SHAPES: dict[str, Shape] = {}
TF_SHAPES: dict[str, Shape] = {}

X = "x: float32[n,4]"
WEIGHTS = f"weights = float32[32,32] {[round(math.sin(i * i) / 4, 3) for i in range(32 * 32)]}"


def shape(function: Shape) -> Shape:
    SHAPES[function.__name__] = lambda size: f"model onnx 18\n{function(size)}"
    return function


def tf_shape(function: Shape) -> Shape:
    TF_SHAPES[function.__name__] = lambda size: f"model tf\n{function(size)}"
    return function


def each(template: str, count: int, between: str = "\n") -> str:
    """`#` stands for 0, 1, 2 and so on, and `%` for the number after it."""
    return between.join(template.replace("#", str(i)).replace("%", str(i + 1)) for i in range(count))


def graph(statements: Iterable[str], inputs: str = X, outputs: str = "y") -> str:
    return "\n".join([f"graph({inputs}) {{", *statements, f"return {outputs}", "}\n"])


def repeated(step: str, count: int, inputs: str = X, first: str = "Tanh(x)") -> str:
    """A chain in which `step` computes `t%` from `t#`."""
    return graph([f"t0 = {first}", each(step, count), f"y = Tanh(t{count})"], inputs)


def joined(part: str, count: int, inputs: str = X) -> str:
    """One Concat of every `t#`."""
    return graph([each(part, count), f"y = Concat({each('t#', count, ', ')}) {{axis=1}}"], inputs)


@shape
def chain(size: int) -> str:
    return repeated("t% = Sin(Identity(Tanh(t#)))", size // 3)


@shape
def concats(size: int) -> str:
    return repeated("t% = Concat(t#, x) {axis=1}", size)


@shape
def concats_in_front(size: int) -> str:
    return repeated("t% = Concat(Mul(x, float32[] #.5), t#) {axis=1}", size // 3)


@shape
def concats_apart(size: int) -> str:
    return repeated("t% = Identity(Concat(t#, x) {axis=1})", size // 2)


@shape
def sequences(size: int) -> str:
    count = size // 3
    steps = ["t0 = SequenceConstruct(x)", each("t% = SequenceInsert(t#, Mul(x, float32[] #.5))", count)]
    return graph([*steps, f"y = ConcatFromSequence(t{count}) {{axis=1}}"])


@shape
def sums(size: int) -> str:
    return repeated("t% = Max(Sum(t#, x), x)", size // 2)


@shape
def constants_added(size: int) -> str:
    return repeated("t% = Mul(Add(t#, float32[4] #.5), float32[] -1)", size // 4)


@shape
def casts(size: int) -> str:
    return repeated("t% = Cast(Cast(t#) {to=11}) {to=1}", size // 2)


@shape
def transposes(size: int) -> str:
    return repeated("t% = Transpose(Sin(t#)) {perm=[1, 2, 0]}", size // 2, "x: float32[n,3,4]")


@shape
def reshapes(size: int) -> str:
    return repeated("t% = Reshape(Unsqueeze(t#, int64[1] 1), Shape(t#))", size // 4)


@shape
def pads_and_slices(size: int) -> str:
    pads, slices = "t% = Pad(t#, int64[4] [0, 1, 0, 0])", "u% = Slice(u#, int64[1] 1, int64[1] 9999999, int64[1] 1)"
    count = size // 6
    steps = ["t0 = Tanh(x)", each(pads, count), f"u0 = Sin(t{count})", each(slices, count), f"y = Tanh(u{count})"]
    return graph(steps)


@shape
def convolutions(size: int) -> str:
    layer = "Conv(t#, float32[2,2,1,1] [0.#1, 0.25, 0.5, 0.125])"
    normalized = f"BatchNormalization({layer}, float32[2] 1, float32[2] 0.#1, float32[2] 0, float32[2] 1)"
    return repeated(f"t% = Add(Relu({normalized}), t#)", size // 9, "x: float32[n,2,3,3]")


@shape
def products(size: int) -> str:
    layer = "Tanh(Add(MatMul(t#, Add(weights, float32[] 0.0#1)), float32[32] 0.#1))"
    return repeated(f"t% = Add({layer}, t#)", size // 7, "x: float32[n,32]", f"Tanh(x)\n{WEIGHTS}")


@shape
def shared_weights(size: int) -> str:
    return repeated("t% = Tanh(MatMul(t#, weights))", size // 2, "x: float32[n,32]", f"Tanh(x)\n{WEIGHTS}")


@shape
def parallel_layers(size: int) -> str:
    part = "t# = Relu(MatMul(x, Add(weights, float32[] 0.0#1)))"
    return joined(part, size // 4, "x: float32[n,32]").replace("{\n", f"{{\n{WEIGHTS}\n", 1)


@shape
def growing_sizes(size: int) -> str:
    step = "t% = Slice(Concat(t#, t#, x) {axis=0}, int64[1] 1, int64[1] 99999999999, int64[1] 0, int64[1] 3)"
    return repeated(step, size // 6)


@shape
def size_arithmetic(size: int) -> str:
    steps = ["t0 = Shape(x) {end=1}", each("t% = Div(Add(Mul(t#, t#), t0), Add(t#, int64[1] %))", size // 5)]
    return graph([*steps, f"y = Add(x, Cast(t{size // 5}) {{to=1}})"])


@shape
def constant_chain(size: int) -> str:
    steps = ["t0 = float32[4] 1", each("t% = Add(Sin(t#), float32[4] #.5)", size // 3)]
    return graph([*steps, f"y = Add(x, t{size // 3})"])


@shape
def fan_out(size: int) -> str:
    return joined("t# = LeakyRelu(x) {alpha=#.5}", size)


@shape
def duplicates(size: int) -> str:
    return joined("t# = Mul(Identity(x), float32[4] 2)", size // 3)


@shape
def many_constants(size: int) -> str:
    return joined("t# = Neg(float32[2,4] #.5)", size // 2).replace("y = Concat(", "y = Concat(x, ")


@shape
def pieces(size: int) -> str:
    count = size // 5
    return joined("t# = Sin(Slice(x, int64[1] #, int64[1] %, int64[1] 1))", count, f"x: float32[n,{count}]")


@shape
def wide_split(size: int) -> str:
    count = size // 2
    split = f"{each('p#', count, ', ')} = Split(x) {{axis=1, num_outputs={count}}}"
    steps = [split, each("t# = Sin(Identity(p#))", count), f"y = Concat({each('t#', count, ', ')}) {{axis=1}}"]
    return graph(steps, f"x: float32[n,{count}]")


@shape
def many_ends(size: int) -> str:
    count = size // 3
    inputs, outputs = each("x#: float32[n,m#]", count, ", "), each("y#", count, ", ")
    return graph(["y = Tanh(x)", each("y# = Identity(Tanh(x#))", count)], f"{X}, {inputs}", f"y, {outputs}")


@shape
def one_value_many_outputs(size: int) -> str:
    return graph(["y = Tanh(x)", each("y# = Identity(y)", size)], X, f"y, {each('y#', size, ', ')}")


@shape
def unused_inputs(size: int) -> str:
    count = size // 2
    return graph(["y = Tanh(x)", each("t# = Sin(x#)", count)], f"{X}, {each('x#: float32[4]', count, ', ')}")


@shape
def nesting(size: int) -> str:
    def branch(name: str, depth: int) -> str:
        inner = branch(f"{name}a", depth - 1) if depth else f"{name}a = Tanh(t#)"
        yes, no = (
            f"graph yes() {{\n{inner}\nreturn {name}a\n}}",
            f"graph no() {{\n{name}b = Sin(t#)\nreturn {name}b\n}}",
        )
        return f"{name} = If(c) {{then_branch={yes}, else_branch={no}}}"

    return repeated(branch("t%", 9), max(size // 40, 1), f"{X}, c: bool[]")


@shape
def wide_loop(size: int) -> str:
    count = size // 6
    inputs = f"i: int64[], go: bool[], {each('a#: float32[n,4]', count, ', ')}"
    steps = each("b# = Sin(a#)", count // 2) + "".join(f"\nb{i} = Identity(a{i})" for i in range(count // 2, count))
    body = f"graph body({inputs}) {{\nagain = Identity(go)\n{steps}\nreturn again, {each('b#', count, ', ')}\n}}"
    loop = f"{each('t#', count, ', ')} = Loop(int64[] 2, _, {each('s#', count, ', ')}) {{body={body}}}"
    kept = ", ".join(f"t{i}" for i in range(0, count, 2))
    return graph([each("s# = Mul(x, float32[] #.5)", count), loop, f"y = Concat({kept}) {{axis=1}}"])


@tf_shape
def functions(size: int) -> str:
    body = "function f#(a: float32[...]) {\nb = Mul(Tanh(a), float32[] #.5)\nreturn result=b\n}"
    return repeated("t% = PartitionedCall(t#) {f=@f#, Tout=[float32]}", size // 5) + each(body, size // 5)


@tf_shape
def control_chain(size: int) -> str:
    return repeated('c# = CheckNumerics(x) {message="c#"}\nt% = Identity(t#, ^c#)', size // 2)


@tf_shape
def no_op_chain(size: int) -> str:
    count = size // 2
    steps = ["t0 = NoOp()", each('c# = CheckNumerics(x) {message="c#"}\nt% = NoOp(^t#, ^c#)', count)]
    return graph([*steps, f"y = Tanh(x, ^t{count})"])


@tf_shape
def control_fan_in(size: int) -> str:
    count = size // 3
    steps = each('c# = Identity(CheckNumerics(x) {message="c#"})\nt# = NoOp(^c#)', count)
    return graph([steps, f"y = Tanh(x, {each('^t#', count, ', ')})"])


@tf_shape
def identity_n(size: int) -> str:
    count = size // 3
    results = ", ".join(["all", *(f"all:{port}" for port in range(1, count))])
    steps = [each("s# = Mul(x, float32[] #.5)", count), f"{results} = IdentityN({each('s#', count, ', ')})"]
    return graph([*steps, each("t# = Sin(all:#)", count), f"y = AddN({each('t#', count, ', ')})"])


@tf_shape
def switches(size: int) -> str:
    step = "s# = Switch(t#, c)\nt% = Merge(Sin(s#), Tanh(s#:1))"
    return repeated(step, size // 4, f"{X}, c: bool[]")


@tf_shape
def variables(size: int) -> str:
    count = size // 3
    handle = 'v# = VarHandleOp() {dtype=float32, shape=shape [4], shared_name="v#"}'
    step = f"{handle}\nt% = Add(t#, ReadVariableOp(v#) {{dtype=float32}})"
    values = each("v#=float32[4] #.5", count)
    return repeated(step, count) + f"signature serving_default(x=x) -> (y=y)\nvariables {{\n{values}\n}}"


@tf_shape
def signatures(size: int) -> str:
    count = size // 4
    steps = ["y = Tanh(x)", each("y# = Sin(Mul(x, float32[] #.5))", count)]
    return graph(steps) + each("signature s#(x=x) -> (y=y#)", count) + "\nsignature serving_default(x=x) -> (y=y)"


@tf_shape
def own_inputs(size: int) -> str:
    count = size // 4
    step = 'y# = Relu(Conv2D(x#, float32[1,1,2,2] #.5) {strides=[1, 1, 1, 1], padding="SAME"})'
    main = graph(["y = Tanh(x)", each(step, count)], f"{X}, {each('x#: float32[n,h,w,2]', count, ', ')}")
    return main + each("signature s#(image=x#) -> (y=y#)", count) + "\nsignature serving_default(x=x) -> (y=y)"
