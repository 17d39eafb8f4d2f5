"""Tiny decoders in each style of export generate text, each engine from its own cache."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

from relax_onnx import Session
from support import assert_same, parse, random

HEADS, GROUPS, SIZE, WORDS, LAYERS = 4, 2, 16, 23, (0, 1)
WIDTH = HEADS * SIZE
ANGLES = np.outer(np.arange(16), 0.5 ** np.arange(SIZE // 2)).astype(np.float32)
CONSTANTS = {
    "table": random(WORDS, WIDTH),
    "unembed": random(WIDTH, WORDS) / 8,
    "gain": 1 + random(WIDTH) / 8,
    "cos": np.cos(ANGLES),
    "sin": np.sin(ANGLES),
    **{
        f"w{name}{layer}": random(WIDTH, width * SIZE, seed=8 * layer + seed) / 8
        for layer in LAYERS
        for seed, (name, width) in enumerate(zip(("q", "k", "v", "o", "qkv"), (4, 2, 2, 4, 8)))
    },
    **{name: np.float32(v) for name, v in {"zero": 0, "half": 0.5, "two": 2, "eps": 1e-5}.items()},
    "hidden": np.float32(-np.inf),
    **{f"i{n}": np.int64(n) for n in (0, 1)},
    **{f"at{n}": np.int64([n]) for n in (1, 2)},
    **{"last": np.int64([-1]), "at12": np.int64([1, 2]), "merged": np.int64([0, 0, WIDTH])},
    **{"qs": np.int64([0, 0, HEADS, SIZE]), "ks": np.int64([0, 0, GROUPS, SIZE])},
    **{"copies": np.int64([1, 1, HEADS // GROUPS, 1, 1]), "heads": np.int64([HEADS])},
}
PRESENTS = [f"present_{kind}{layer}" for layer in LAYERS for kind in "kv"]
PASTS = [name.replace("present", "past") for name in PRESENTS]
OUTPUTS = ["logits", *PRESENTS]

# In a layer's text, # stands for its number. It reads n#, and gives a# and its presents.
NORM = """s# = Pow(x#, two)  m# = ReduceMean(s#, last)  e# = Add(m#, eps)  r# = Sqrt(e#)
    u# = Div(x#, r#)  n# = Mul(gain, u#)"""
PROJECTIONS = "q# = MatMul(n#, wq#)  k# = MatMul(n#, wk#)  v# = MatMul(n#, wv#)"
MASK = """total = Shape<start = 1>(mask)  count = Squeeze(total)  new = Shape<start = 1>(ids)
    added = Squeeze(new)  done = Sub(count, added)  keys = Range(i0, count, i1)
    queries = Range(done, count, i1)  rows = Unsqueeze(queries, at1)
    causal = LessOrEqual(keys, rows)  real = Cast<to = 9>(mask)  wide = Unsqueeze(real, at12)
    seen = And(causal, wide)"""


def layers(attention):
    body = f"{NORM} {attention}  o# = MatMul(a#, wo#)  x@ = Add(x#, o#)"
    stack = " ".join(body.replace("#", str(n)).replace("@", str(n + 1)) for n in LAYERS)
    return f"x0 = Gather(table, ids) {stack} logits = MatMul(x{len(LAYERS)}, unembed)"


def builder():
    lengths = """sums = ReduceSum<keepdims = 0>(mask, at1)  ends = Sub(sums, at1)
        seqlens = Cast<to = 6>(ends)  dims = Shape(mask)  count = Gather(dims, i1)
        total = Cast<to = 6>(count)"""
    return lengths + layers(
        f"""p# = MatMul(n#, wqkv#)  a#, present_k#, present_v# = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {GROUPS}, do_rotary = 1>
        (p#, "", "", past_k#, past_v#, seqlens, total, cos, sin)"""
    )


def optimum(with_past=True):
    cache = "Concat<axis = -2>(past_{0}#, {0}h#)" if with_past else "Identity({0}h#)"
    grouped = f"""{{0}}r# = Reshape({{0}}#, ks)  {{0}}h# = Transpose<perm = [0, 2, 1, 3]>({{0}}r#)
        present_{{0}}# = {cache}  {{0}}u# = Unsqueeze(present_{{0}}#, at2)
        {{0}}e# = Expand({{0}}u#, copies)  {{0}}b# = Shape<end = 1>(present_{{0}}#)
        {{0}}d# = Shape<start = 2>(present_{{0}}#)
        {{0}}n# = Concat<axis = 0>({{0}}b#, heads, {{0}}d#)  {{0}}a# = Reshape({{0}}e#, {{0}}n#)"""
    return f"{MASK}  bias = Where(seen, zero, hidden) " + layers(
        f"""{PROJECTIONS} {grouped.format("k")} {grouped.format("v")}
        qr# = Reshape(q#, qs)  qh# = Transpose<perm = [0, 2, 1, 3]>(qr#)  qm# = Mul(qh#, half)
        kt# = Transpose<perm = [0, 1, 3, 2]>(ka#)  km# = Mul(kt#, half)  sc# = MatMul(qm#, km#)
        sb# = Add(sc#, bias)  p# = Softmax(sb#)  bad# = IsNaN(p#)  pr# = Where(bad#, zero, p#)
        c# = MatMul(pr#, va#)  ct# = Transpose<perm = [0, 2, 1, 3]>(c#)
        a# = Reshape(ct#, merged)"""
    )


def merged():
    def branch(with_past):
        text = f"branch () => ({', '.join(OUTPUTS)}) {{ {optimum(with_past)} }}"
        return text.replace("logits", "scores").replace("present", "fresh")

    branches = f"then_branch = {branch(True)}, else_branch = {branch(False)}"
    return f"{', '.join(OUTPUTS)} = If(use_cache) <{branches}>"


def standard():
    return f"{MASK} " + layers(
        f"""{PROJECTIONS}  qt# = RotaryEmbedding<num_heads = {HEADS}>(q#, cos, sin, positions)
        kt# = RotaryEmbedding<num_heads = {GROUPS}>(k#, cos, sin, positions)
        a#, present_k#, present_v# = Attention
        <q_num_heads = {HEADS}, kv_num_heads = {GROUPS}, is_causal = 1>
        (qt#, kt#, v#, seen, past_k#, past_v#)"""
    )


def decoder(style):
    size = "size" if style is builder else SIZE
    pasts = ", ".join(f"float[batch, {GROUPS}, past, {size}] {name}" for name in PASTS)
    model = parse(
        f"""(int64[batch, new] ids, int64[batch, total] mask, int64[batch, new] positions,
        bool[1] use_cache, {pasts}) => ({", ".join(OUTPUTS)}) {{ {style()} }}""",
        opset=23,
        com_microsoft=1,
    )
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in CONSTANTS.items())
    return model


def generate(session, mask):
    """Every output of a prompt and four greedy steps."""
    ids = np.random.default_rng(0).integers(0, WORDS, mask.shape)
    cache, steps = [np.zeros((len(mask), GROUPS, 0, SIZE), np.float32)] * len(PASTS), []
    for step in range(5):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        feeds = {
            "ids": ids,
            "mask": mask,
            "positions": positions,
            "use_cache": np.array([step > 0]),
        }
        steps.append(session.run(None, {**feeds, **dict(zip(PASTS, cache))}))
        logits, *cache = steps[-1]
        ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    return steps


@pytest.mark.parametrize("style", [builder, optimum, merged, standard])
def test_generation(style):
    model = decoder(style)
    ours, theirs = Session(model), onnxruntime.InferenceSession(model.SerializeToString())
    padded = np.int64([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 0, 1]])
    for mask in (padded[:1], padded[:, ::-1].copy() if style is builder else padded):
        assert_same(generate(ours, mask), generate(theirs, mask), atol=2e-5)
