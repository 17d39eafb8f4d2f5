"""Single nodes, written out, of the operators that the fuzzer has no recipe for."""

from listed import experimental, microsoft, ml

NODES = [*experimental.NODES, *microsoft.NODES, *ml.NODES]


def models_of(op):
    return (node.model()[0] for node in NODES if node.op == op)
