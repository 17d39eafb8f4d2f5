"""docs/operators.md names every refusal that the schemas and the source reveal."""

import ast
import inspect
import re
import typing
from pathlib import Path

import onnx
from onnxruntime.capi._pybind_state import get_all_operator_schema

import relax_onnx_passes
from relax_onnx_passes.dialect.ops import PREFIX, qualify
from relax_onnx_passes.rules.sets import decompose, lower, upgrade

PAGE = (Path(__file__).parent.parent / "docs" / "operators.md").read_text(encoding="utf-8")
SOURCE = Path(relax_onnx_passes.__file__).parent
# How a message tells a limit of ours from a fault of the model's.
LIMIT = re.compile(r"not supported|static|fixed|not known|too large|too many nodes|no arithmetic")


def documented_limits():
    rows = {}
    for section in PAGE.split("\n## "):
        for name, limits in re.findall(r"^\| (\w+) \|.*\|(.*)\|$", section, re.MULTILINE):
            rows[qualify(section.partition("\n")[0], name)] = limits
    return rows


def refused_names(rule, schema):
    """The attributes and inputs that `rule` does not take, or takes with one value only."""
    parameters = inspect.signature(rule.function).parameters
    kinds = [parameter.kind.name for parameter in parameters.values()]
    if "VAR_KEYWORD" not in kinds:
        yield from (name for name in schema.attributes if name not in parameters)
    if "VAR_POSITIONAL" not in kinds:
        yield from (formal.name for formal in schema.inputs[kinds.count("POSITIONAL_OR_KEYWORD") :])
    for name, parameter in parameters.items():
        if typing.get_origin(parameter.annotation) is typing.Literal:
            if len(typing.get_args(parameter.annotation)) == 1:
                yield name


def test_refused_attributes_and_inputs():
    contributed = [s for s in get_all_operator_schema() if s.domain == "com.microsoft"]
    schemas = {}
    for schema in [*onnx.defs.get_all_schemas_with_history(), *contributed]:
        schemas.setdefault(qualify(schema.domain, schema.name), []).append(schema)
    limits = documented_limits()
    unnamed = {
        (op, name)
        for rule in [*upgrade, *decompose, *lower]
        for op in [rule.roots()[0].removeprefix(PREFIX)]
        for schema in schemas.get(op, ())
        if schema.since_version in rule.versions
        for name in refused_names(rule, schema)
        if name not in limits[op] and not name.endswith("_strings")  # a limit of all operators
    }
    assert unnamed == set()


def limit_messages(tree):
    for call in (x for x in ast.walk(tree) if isinstance(x, ast.Call) and x.args):
        if re.search(r"(require|OnnxError)$", ast.unparse(call.func)):
            if LIMIT.search(message := ast.unparse(call.args[-1])):
                yield message


def test_limits_in_messages():
    """The page quotes the message, or its rule states a limit. A helper's are its file's rules."""
    quoted = re.findall(r'"([^"]+)"', PAGE.partition("## Refused")[0])
    unnamed = []
    for folder in ("rules", "operators", "flow", "tensor"):
        for path in sorted((SOURCE / folder).rglob("*.py")):
            text = path.read_text(encoding="utf-8")
            for definition in ast.parse(text).body:
                is_rule = re.match(r"@(lower|upgrade|decompose)", source := ast.unparse(definition))
                if "Limit: " not in (source if is_rule else text):
                    messages = limit_messages(definition)
                    unnamed += [(path.name, m) for m in messages if not any(q in m for q in quoted)]
    assert unnamed == []
