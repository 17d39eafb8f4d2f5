import ml_dtypes
import numpy as np
import pytest

from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from support import assert_same, check, parse, random, tuned


def at(position):
    return np.array(position, np.int64)


def test_a_sequence_of_known_length_costs_nothing():
    model = parse("""(float[n,3] x) => (y) <int64 first = {0}, int64 last = {-1}> {
        columns = SplitToSequence<axis=1, keepdims=0>(x)
        a = SequenceAt(columns, last)
        fewer = SequenceErase(columns, first)
        more = SequenceInsert(fewer, a, first)
        y = ConcatFromSequence<axis=-1, new_axis=1>(more)
    }""")
    assert "ffi." not in OnnxSemanticsPipeline()(from_onnx(model)).script()
    check(model, {"x": random(2, 3)}, {"x": random(5, 3)})


def test_stored_tensors_keep_their_values():
    model = parse("""(float[64] x, int64 p) => (float[64] y) {
        a = Neg(x)  b = Abs(x)
        s = SequenceConstruct(a, b)
        t = SequenceInsert(s, x, p)
        c = Exp(x)  d = Sin(c)  e = Cos(d)
        u = SequenceInsert(t, e)
        y = ConcatFromSequence<axis=0>(u)
    }""")
    check(model, *({"x": random(64), "p": at(p)} for p in (0, 2, -1)))


def test_editing_an_input_sequence_leaves_it_as_it_was():
    model = parse("""(seq(float[n,2]) s, float[m,2] x, int64 p)
        => (seq(float[?,2]) more, seq(float[?,2]) fewer, float[?,2] item, float[?,2] all, int64 n) {
        more = SequenceInsert(s, x, p)
        fewer = SequenceErase(s, p)
        picked = SequenceAt(s, p)
        item = Neg(picked)
        all = ConcatFromSequence<axis=0>(s)
        n = SequenceLength(s)
    }""")
    feeds = {"s": [random(1, 2), random(0, 2), random(3, 2)], "x": random(4, 2)}
    check(model, *({**feeds, "p": at(p)} for p in (0, 2, -3)), paths=[tuned])
    run = tuned(model)
    for position in (3, -4, 1 << 62):
        with pytest.raises(OnnxError, match="position is out of range"):
            run({**feeds, "p": at(position)})


@pytest.mark.parametrize(
    "declared, splits",
    [("int64", [2, 3, 9]), ("int64[3]", [[1, 0, 4]]), ("int32[k]", [[5], [2, 0, 1, 2]])],
)
def test_split_known_only_at_run_time(declared, splits):
    model = parse(f"""(float[2,n] x, {declared} split) => (seq(float[2,?]) s, float[2,n] y) {{
        s = SplitToSequence<axis=-1>(x, split)
        y = ConcatFromSequence<axis=1>(s)
    }}""")
    x, dtype = random(2, 5), declared[:5]
    check(model, *({"x": x, "split": np.array(s, dtype)} for s in splits), paths=[tuned])
    with pytest.raises(OnnxError, match="SplitToSequence"):
        tuned(model)({"x": x, "split": np.array(splits[0], dtype) * 0})


def test_a_loop_builds_a_sequence():
    model = parse("""(int64 m, float[n] x) => (float[?,n] y) <int64 zero = {0}, int64 end = {-1}> {
        none = SequenceEmpty()
        s = Loop(m, "", none) <body = b (int64 i, bool go, seq(float[n]) old)
            => (bool on, seq(float[n]) new) {
            on = Identity(go)
            later = Greater(i, zero)
            last = If(later) <then_branch = t () => (float[n] a) { a = SequenceAt(old, end) },
                              else_branch = e () => (float[n] a) { a = Identity(x) }>
            next = Add(last, x)
            new = SequenceInsert(old, next)
        }>
        y = ConcatFromSequence<axis=0, new_axis=1>(s)
    }""")
    check(model, {"m": at(5), "x": random(3)}, {"m": at(1), "x": random(2)})
    with pytest.raises(OnnxError, match="sequence is empty"):
        tuned(model)({"m": at(0), "x": random(3)})


def test_sequence_map_over_known_and_unknown_lengths():
    model = parse("""(seq(float[n]) s, float[2] x) => (seq(float[?]) a, seq(float[?]) b) {
        pair = SequenceConstruct(x, x)
        a = SequenceMap(s, x) <body = f (float[n] e, float[2] k) => (float[?] r) {
            r = Concat<axis=0>(e, k) }>
        b = SequenceMap(pair) <body = g (float[2] e) => (float[2] r) { r = Mul(e, x) }>
    }""")
    sequences = ([], [random(1)], [random(n) for n in range(5)])
    check(
        model,
        *({"s": s, "x": random(2)} for s in sequences),
        witness=lambda _, f: [[np.append(e, f["x"]) for e in f["s"]], [f["x"] ** 2] * 2],
        paths=[tuned],
    )


def test_narrow_elements():
    model = parse(
        """(seq(bfloat16[n]) s, bfloat16[m] x) => (seq(bfloat16[1]) t, bfloat16[n] y)
        <int64 first = {0}> {
        t = SplitToSequence(x)
        a = SequenceAt(s, first)
        y = Neg(a)
        }""",
        opset=24,
    )
    a, x = random(3, dtype=ml_dtypes.bfloat16), random(2, dtype=ml_dtypes.bfloat16)
    assert_same(tuned(model)({"s": [a], "x": x}), [[x[:1], x[1:]], -a])


def test_an_optional_input_with_a_default():
    model = parse("""(optional(float[n]) o, float[n] x) => (float[n] y, optional(float[n]) same) {
        given = OptionalHasElement(o)
        y = If(given) <
            then_branch = t () => (float[n] a) { v = OptionalGetElement(o)  a = Add(v, x) },
            else_branch = e () => (float[n] a) { a = Identity(x) }>
        same = Identity(o)
    }""")
    run, x = tuned(model), random(3)
    assert_same(run({"o": x, "x": x}), [x + x, x])
    assert_same(run({"o": None, "x": x}), [x, None])


def test_an_empty_optional_has_no_element_to_get():
    run = tuned(parse("(optional(float[2]) o) => (float[2] y) { y = OptionalGetElement(o) }"))
    with pytest.raises(OnnxError, match="optional is empty"):
        run({"o": None})


@pytest.mark.parametrize(
    "graph, message",
    [
        ("(seq(float[2]) s) => (y) { y = Relu(s) }", "Relu.*cannot be a sequence"),
        ("(float[2] x) => (y) { y = SequenceLength(x) }", "SequenceLength.*cannot be"),
        ("(seq(float[2]) s, int64[2] x) => (y) { y = SequenceInsert(s, x) }", "Insert.*int64"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(graph, message):
    with pytest.raises(OnnxError, match=message):
        tuned(parse(graph))


def test_two_appends_to_one_sequence_do_not_see_each_other():
    model = parse("""(seq(float[2]) s, float[2] a, float[2] b) => (seq(float[2]) p, seq(float[2]) q,
        seq(float[2]) r, seq(float[2]) same, float[2] end) <int64 last = {-1}> {
        p = SequenceInsert(s, a)  q = SequenceInsert(s, b)  r = SequenceInsert(p, b)
        same = Identity(s)  end = SequenceAt(p, last)
    }""")
    a, b = random(2, seed=1), random(2, seed=2)
    check(model, {"s": [random(2)], "a": a, "b": b}, paths=[tuned])


def test_a_loop_appends_thirty_thousand_times():
    model = parse("""(int64 m) => (int64[?] y) {
        none = SequenceEmpty<dtype=7>()
        all = Loop(m, "", none) <body = b (int64 i, bool go, seq(int64) s)
            => (bool on, seq(int64) t) { on = Identity(go)  t = SequenceInsert(s, i) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)
    }""")
    check(model, {"m": np.array(30_000)}, witness=lambda *_: [np.arange(30_000)], paths=[tuned])
