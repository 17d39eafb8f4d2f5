import numpy as np
from onnx import helper, numpy_helper

from support import check, ort, tuned


class Node:
    """Its input at `fed` is fed, with a named first dim. `imports` is its own domain's opset."""

    def __init__(
        self, op, *inputs, fed=0, outputs=1, imports=1, witness=ort, atol=1e-5, **attributes
    ):
        self.op, self.inputs, self.attributes = op, inputs, attributes
        self.fed, self.outputs, self.imports = fed, outputs, imports
        self.witness, self.atol = witness, atol

    def __repr__(self):
        return self.op.rpartition(".")[2]

    def model(self):
        """The model, and its feeds."""
        domain, _, op_type = self.op.rpartition(".")
        names = ["" if value is None else f"x{i}" for i, value in enumerate(self.inputs)]
        arrays = {name: np.asarray(value) for name, value in zip(names, self.inputs) if name}
        x = arrays.pop(fed := names[self.fed])
        dims = ["n", *x.shape[1:]][: x.ndim]
        results = [f"y{i}" for i in range(self.outputs)]
        graph = helper.make_graph(
            [
                helper.make_node(
                    op_type, names, results, "under_test", domain=domain, **self.attributes
                )
            ],
            "main",
            [helper.make_tensor_value_info(fed, helper.np_dtype_to_tensor_dtype(x.dtype), dims)],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(array, name) for name, array in arrays.items()],
        )
        opsets = [helper.make_opsetid(*item) for item in {"": 21, domain: self.imports}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), {fed: x}

    def check(self, paths=(tuned,)):
        check(*self.model(), paths=paths, witness=self.witness, atol=self.atol)


def codes(*shape, dtype=np.uint8, seed=0):
    """Random bytes, or the low bits of them."""
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)
