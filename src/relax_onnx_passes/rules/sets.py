"""The sets that the built-in rules belong to. Each pass applies one or a few of them."""

from relax_onnx_passes.rewrite.rule import RuleSet

upgrade = RuleSet(needs_shapes=False)  # raw to raw: an old form becomes the newest
decompose = RuleSet(needs_shapes=False)  # raw to raw: an operator becomes simpler ones
recognize = RuleSet()  # raw to Relax: several nodes that spell out one operator
lower = RuleSet()  # raw to Relax
guard_nan = RuleSet()  # Relax to Relax
