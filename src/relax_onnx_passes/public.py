"""The names that the package offers, but for `OnnxError`. Importing them loads every rule."""

from relax_onnx_passes.passes import (
    BroadcastExpand,
    DecomposeLpPool,
    LowerOnnxOps,
    OnnxSemanticsPipeline,
    PreserveNaN,
    SelectResizeRank,
    UpgradeOpsets,
)
from relax_onnx_passes.rewrite.matching import Match
from relax_onnx_passes.rewrite.nodes import node
from relax_onnx_passes.rewrite.patterns import is_onnx
from relax_onnx_passes.rewrite.rule import Rule, rule
from relax_onnx_passes.targets.cpu import OptimizeForCPU
from relax_onnx_passes.targets.gpu import OptimizeForGPU
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor

__all__ = [
    "BroadcastExpand",
    "DecomposeLpPool",
    "LowerOnnxOps",
    "Match",
    "OnnxSemanticsPipeline",
    "OptimizeForCPU",
    "OptimizeForGPU",
    "PreserveNaN",
    "Rule",
    "SelectResizeRank",
    "Tensor",
    "UpgradeOpsets",
    "is_onnx",
    "node",
    "op",
    "rule",
]
