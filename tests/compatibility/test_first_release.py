"""Programs written against the first release keep working.

names.txt and flags.txt hold its public names and flags, and examples/ the code in its docs. They
are a record: a change that needs them edited breaks somebody's program.
"""

import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from tvm.relax import dpl

import relax_onnx_passes as passes
from relax_onnx import Session, cli
from support import assert_same, parse

HERE = Path(__file__).parent


def lines(name):
    return (HERE / name).read_text(encoding="utf-8").splitlines()


def accepts_every_call(new, old):
    """Parameters keep their names, positions and defaults, and a new one has a default."""
    positional = [p.name for p in old.parameters.values() if p.kind <= p.VAR_POSITIONAL]
    if list(new.parameters)[: len(positional)] != positional:
        return False
    for name, was in old.parameters.items():
        now = new.parameters.get(name)
        if now is None or now.kind not in (was.kind, now.POSITIONAL_OR_KEYWORD):
            return False
        if was.default not in (was.empty, ..., now.default):
            return False
    added = (p for p in new.parameters.values() if p.name not in old.parameters)
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added
    )


def test_names_and_signatures():
    changed = []
    for line in lines("names.txt"):
        name, has_signature, parameters = line.partition("(")
        found = pkgutil.resolve_name(name)
        if has_signature:
            old = inspect.signature(eval(f"lambda {parameters[:-1]}: None"))
            if not accepts_every_call(inspect.signature(found), old):
                changed.append(f"{line} is now {inspect.signature(found)}")
    assert changed == []


def test_the_arguments_of_the_passes():
    for make in (passes.UpgradeOpsets, passes.DecomposeLpPool, passes.LowerOnnxOps):
        make(), make([]), make(rules=[])
    passes.OptimizeForCPU(), passes.OptimizeForCPU("llvm"), passes.OptimizeForCPU(target="llvm")


@pytest.mark.parametrize("line", lines("flags.txt"), ids=lambda line: line.split()[0])
def test_flags(line):
    name, *flags = line.split()
    command = cli.main.get_command(click.Context(cli.main), name)
    assert set(flags) <= {flag for p in command.params for flag in p.opts + p.secondary_opts}


@pytest.mark.parametrize("path", sorted(HERE.glob("examples/*")), ids=lambda path: path.stem)
def test_examples(path, tmp_path):
    result = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_pattern_of_one_node_with_a_function_of_its_inputs():
    pattern = (dpl.is_op("onnx.LeakyRelu") | dpl.is_op("onnx.Elu"))(dpl.wildcard())
    rules = [
        passes.Rule(pattern, lambda x, *, alpha: x + alpha),
        passes.Rule(dpl.is_op("onnx.Neg")(dpl.wildcard()), lambda m: m * 2, range(13, 14)),
    ]
    model = parse("(float[n] x) => (y) { a = Elu(x)  b = LeakyRelu<alpha = 0.5>(a)  y = Neg(b) }")
    assert_same(Session(model, rules=rules).run(None, {"x": [-1]}), [np.float32([1])])
