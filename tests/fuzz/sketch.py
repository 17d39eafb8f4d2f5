"""A model under construction whose shapes, and even ranks, differ between its sets of feeds."""

import numpy as np
from onnx import helper, numpy_helper

from fuzz import witnesses
from fuzz.case import Case, reads
from fuzz.draft import require
from fuzz.specification import NoAnswer

_MAX_ELEMENTS = 20_000


class Sketch:
    """Values are names. A set of feeds for which a node has no answer is given up."""

    def __init__(self, random, opset, shapes, sizes, runs=6):
        """`shapes` declares the float inputs, whose named dims are drawn from `sizes`."""
        self.random, self.opset, self.shapes = random, opset, shapes
        self.nodes, self.runs, self._constants = [], [], {}
        rng = np.random.default_rng(random.getrandbits(32))
        names = sorted({dim for shape in shapes.values() for dim in shape if isinstance(dim, str)})
        for _ in range(runs):
            size = {name: random.choice(sizes) for name in names}
            self.runs.append(
                {
                    name: rng.standard_normal([size.get(dim, dim) for dim in shape], np.float32)
                    for name, shape in shapes.items()
                }
            )

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def dtype(self, name):
        return self.runs[0][name].dtype

    def constant(self, value, dtype=np.int64):
        name = f"c{len(self._constants)}"
        self._constants[name] = np.asarray(value).astype(dtype)
        for run in self.runs:
            run[name] = self._constants[name]
        return name

    def keep(self, holds):
        """Give up the runs whose values `holds` rejects."""
        kept = [run for run in self.runs if holds(run)]
        require(len(kept) >= 3)
        self.runs = kept

    def node(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        node = helper.make_node(op, inputs, [name], **attributes)

        def computes(run):
            try:
                answers = witnesses.answers(node, self.opset, {x: run[x] for x in reads(node)})
            except NoAnswer:
                return False
            run[name] = y = answers[0][0]
            return len(answers) == 1 and y.size <= _MAX_ELEMENTS and y.ndim <= 6

        self.keep(computes)
        self.nodes.append(node)
        return name

    def attempt(self, step, *arguments):
        """What `step` returns, or None, with nothing added, if it leads nowhere."""
        count, runs = len(self.nodes), self.runs
        try:
            return step(self, *arguments)
        except NoAnswer:
            self.nodes, self.runs = self.nodes[:count], runs
            return None

    def finish(self):
        """The case. Its outputs are what no node reads."""
        require(self.nodes)
        used = {name for node in self.nodes for name in reads(node)}
        inputs = [name for name in self.shapes if name in used]
        outputs = [node.output[0] for node in self.nodes if node.output[0] not in used]
        graph = helper.make_graph(
            self.nodes,
            "main",
            [self._declared(name, self.shapes[name]) for name in inputs],
            [self._declared(name, None) for name in outputs],
            [
                numpy_helper.from_array(x, name)
                for name, x in self._constants.items()
                if name in used
            ],
        )
        feed_sets = [{name: run[name] for name in inputs} for run in self.runs]
        return Case(witnesses.model_of(graph, self.opset), feed_sets)

    def _declared(self, name, shape):
        code = helper.np_dtype_to_tensor_dtype(self.dtype(name))
        return helper.make_tensor_value_info(name, code, shape)
