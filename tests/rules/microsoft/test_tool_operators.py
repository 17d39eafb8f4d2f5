"""What ONNX Runtime's optimizer, quantizer and model builder write."""

import numpy as np
import pytest
from tvm import relax

from listed.microsoft import NODES, gather, ms
from listed.node import codes
from relax_onnx import OnnxError, from_onnx
from relax_onnx_passes import OnnxSemanticsPipeline
from relax_onnx_passes.dialect.dtypes import from_constant, is_constant
from support import random, tuned


@pytest.mark.parametrize("node", NODES, ids=repr)
def test_agrees_with_onnx_runtime(node):
    node.check()


def constant_bytes(node):
    sizes = []
    relax.analysis.post_order_visit(
        OnnxSemanticsPipeline()(from_onnx(node.model()[0]))["main"],
        lambda expr: sizes.append(from_constant(expr).nbytes if is_constant(expr) else 0),
    )
    return sum(sizes)


def test_packed_weights_stay_packed():
    packed, scales = codes(64, 64), random(64, 1)
    sizes = {"K": 128, "N": 64, "block_size": 128}
    product = ms(
        "MatMulBnb4", random(2, 128), packed.ravel(), scales.ravel(), quant_type=1, **sizes
    )
    for node in (gather(packed, scales, block_size=128), product):
        assert packed.nbytes < constant_bytes(node) < 1.1 * packed.nbytes


def test_an_index_beyond_the_table_is_refused():
    run = tuned(gather(codes(5, 24), random(5, 3)).model()[0])
    with pytest.raises(OnnxError, match="index is out of range"):
        run({"x1": np.int64([[0, 5, 1]])})


def test_scales_must_fit_the_blocks():
    with pytest.raises(OnnxError, match="scales is"):
        tuned(gather(codes(5, 24), random(5, 2)).model()[0])
