import numpy as np
import pytest

from relax_onnx import OnnxError
from support import check, parse, plain, random, reference


def feeds(**shapes):
    return {name: random(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def test_causal_grouped_attention_with_a_cache():
    model = parse(
        """(float[b,s,16] q, float[b,s,8] k, float[b,s,8] v, float[s,t] mask,
            float[b,2,p,4] pk, float[b,2,p,4] pv) => (y, keys, values) {
        y, keys, values = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q,k,v,mask,pk,pv)
        }""",
        opset=23,
    )
    sets = []
    for b, s, p in ((2, 3, 0), (1, 1, 5)):
        new, past = (b, s, 8), (b, 2, p, 4)
        sets.append(feeds(q=(b, s, 16), k=new, v=new, mask=(s, s + p), pk=past, pv=past))
    check(model, *sets, witness=reference, atol=1e-5)


def test_windowed_attention_with_padded_keys_and_a_short_mask():
    model = parse(
        """(float[b,2,s,4] q, float[b,2,t,4] k, bool[s,m] mask, int64[b] lens) => (y) {
        y = Attention<left_window_size=2, right_window_size=1, softcap=2.0>(q,k,k,mask,"","",lens)
        }""",
        opset=25,
    )
    sets = [
        {
            **feeds(q=(len(lens), 2, s, 4), k=(len(lens), 2, 6, 4)),
            "mask": random(s, m) > -0.5,
            "lens": np.array(lens),
        }
        for s, m, lens in ((3, 5, [5, 2]), (1, 6, [6]))
    ]
    check(model, *sets, witness=reference, atol=1e-5)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_partial_rotary_embedding(interleaved):
    model = parse(
        f"""(float[b,s,12] x, float[9,2] cos, float[9,2] sin, int64[b,s] at) => (y) {{
        y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=4, interleaved={interleaved}>
            (x, cos, sin, at)
        }}""",
        opset=23,
    )
    sets = (
        {**feeds(x=(b, s, 12), cos=(9, 2), sin=(9, 2)), "at": np.arange(b * s).reshape(b, s)}
        for b, s in ((2, 3), (1, 1))
    )
    check(model, *sets, witness=reference)


def test_linear_attention():
    model = parse(
        """(float[b,t,8] q, float[b,t,4] k, float[b,t,6] v, float[b,2,2,3] past,
            float[b,t,2] decay, float[b,t,1] beta) => (y, state) {
        y, state = LinearAttention<q_num_heads=4, kv_num_heads=2>(q, k, v, past, decay, beta)
        }""",
        opset=29,
    )
    sets = (
        feeds(
            q=(b, t, 8),
            k=(b, t, 4),
            v=(b, t, 6),
            past=(b, 2, 2, 3),
            decay=(b, t, 2),
            beta=(b, t, 1),
        )
        for b, t in ((2, 3), (1, 1), (2, 0))
    )
    check(model, *sets, witness=reference, atol=1e-5)


def flex_model(heads, modifier):
    return parse(
        f"""(float[b,{heads},s,4] q, float[b,2,t,4] k, float[s,t] bias) => (y) {{
        y = ai.onnx.preview.FlexAttention<score_mod = m (float[?,?,?,?] x) => (z) {{
            z = {modifier} }}>(q, k, k)
        }}""",
        opset=26,
        ai_onnx_preview=1,
    )


def test_flex_attention_with_a_captured_bias():
    def witness(_, given):
        k = given["k"].repeat(2, axis=1)
        weights = np.exp(given["q"] @ k.swapaxes(2, 3) / 2 + given["bias"])
        return [weights / weights.sum(-1, keepdims=True) @ k]

    sizes = ((2, 3, 5), (1, 1, 2))
    sets = (feeds(q=(b, 4, s, 4), k=(b, 2, t, 4), bias=(s, t)) for b, s, t in sizes)
    check(flex_model(4, "Add(x, bias)"), *sets, witness=witness, atol=1e-5)


@pytest.mark.parametrize(
    "heads, modifier, message",
    [(3, "Neg(x)", "not a multiple"), (4, "Identity(bias)", "output of score_mod")],
)
def test_invalid_flex_attention(heads, modifier, message):
    with pytest.raises(OnnxError, match=message):
        plain(flex_model(heads, modifier))


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention<scale = 1.0>(q, k, v)",
        """t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  m = Where(seen, s, hidden)
        p = Softmax(m)  y = MatMul(p, v)""",
    ],
    ids=["whole", "spelled out with Where"],
)
def test_scores_far_from_zero(body):
    """Their powers overflow or vanish, unless each row's maximum is subtracted first."""
    model = parse(
        f"""(float[1,2,s,8] q, float[1,2,t,8] k, float[1,2,t,8] v) => (y)
        <bool seen = {{1}}, float hidden = {{-1e4}}> {{ {body} }}""",
        opset=23,
    )
    sets = []
    for queries, sign in ((1, 1), (1, -1), (40, 1), (40, -1)):
        given = feeds(q=(1, 2, queries, 8), k=(1, 2, 300, 8), v=(1, 2, 300, 8))
        given["q"][..., 0], given["k"][..., 0] = 15 * sign, 15
        sets.append(given)
    check(model, *sets, witness=reference, atol=1e-4)


def test_only_a_row_that_sees_no_key_is_zero():
    model = parse(
        """(float[1,1,3,4] q, float[1,1,3,4] k, bool[3,3] mask) => (y) {
        y = Attention<is_causal = 1>(q, k, k, mask) }""",
        opset=24,
    )
    given = {**feeds(q=(1, 1, 3, 4), k=(1, 1, 3, 4)), "mask": np.tile([False, True, True], (3, 1))}
    given["q"][0, 0, 2] = np.nan
    check(model, given, witness=reference)
