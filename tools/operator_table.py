"""Writes docs/operators.md from the rules. Run it from anywhere, or with `make docs`."""

import inspect
import itertools
from collections import defaultdict
from pathlib import Path

import onnx

from relax_onnx_passes import Rule
from relax_onnx_passes.dialect.bodies import has_body
from relax_onnx_passes.dialect.ops import PREFIX, find_schema, qualify
from relax_onnx_passes.dialect.strings import REWRITTEN
from relax_onnx_passes.rules.sets import decompose, lower, upgrade

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
REFUSED = "refused"

_INTERNAL_DOMAIN = "relax_onnx"
_LIMIT = "Limit: "
_INTRODUCTION = """\
# Operators

`make docs` generates this page from the rules and from ONNX's schemas, up to opset {opset}.

A version is an opset in which ONNX changed an operator. Add has the versions 7 and 13 and none in
between, so a model at opset 12 uses version 7. Each version is handled in one of these ways:

| Way | Meaning |
|---|---|
| rule | A rule lowers it to Relax |
| upgrade | A rule rewrites it as a later version |
| decomposition | A rule rewrites it as simpler operators |
| function body | The body in ONNX's schema is expanded |
| boundary | The importer rewrites it to work on [codes and rows](tabular.md) |

Every attribute, optional input and element type is supported, except as the column Limits says.
Strings serve only as [labels and categories](tabular.md), and complex numbers are refused.
Ranks are static: an operand that
decides a result's rank, such as Reshape's `shape`, must have a fixed length. What is refused raises
`OnnxError`, which names the node. Add what is missing by [writing a rule](writing-a-rule.md).
"""


def _rules_by_operator() -> dict[str, list[tuple[str, Rule]]]:
    """Each operator's rules, in the order in which the pipeline tries them."""
    found = defaultdict(list)
    for way, rules in {"upgrade": upgrade, "decomposition": decompose, "rule": lower}.items():
        for rule in rules:
            found[rule.roots()[0].removeprefix(PREFIX)].append((way, rule))
    return found


def coverage() -> dict[str, dict[int, str]]:
    """How each version of each operator is handled, by qualified name."""
    rules, versions = _rules_by_operator(), defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[qualify(schema.domain, schema.name)].append(schema.since_version)
    for name in rules.keys() - versions.keys():
        versions[name] = [rule.versions.start for _, rule in rules[name]]

    def way_of(name: str, version: int) -> str:
        fallback = "function body" if has_body(find_schema(name, version)) else REFUSED
        if REWRITTEN.get(name) == version:
            return "boundary"
        return next((way for way, rule in rules[name] if version in rule.versions), fallback)

    return {name: {v: way_of(name, v) for v in sorted(versions[name])} for name in sorted(versions)}


def _limits(rules: list[tuple[str, Rule]]) -> str:
    docstrings = (inspect.getdoc(rule.function) or "" for _, rule in rules)
    texts = (" ".join(doc.partition(_LIMIT)[2].split()).replace("*", r"\*") for doc in docstrings)
    return " ".join(text[0].upper() + text[1:] for text in dict.fromkeys(texts) if text)


def _versions(ways: dict[int, str]) -> str:
    runs = itertools.groupby(ways, key=ways.__getitem__)
    return "; ".join(f"{', '.join(map(str, versions))}: {way}" for way, versions in runs)


def render() -> str:
    rules = _rules_by_operator()
    rows, refused = defaultdict(list), defaultdict(list)
    for name, ways in coverage().items():
        domain, _, op_type = name.rpartition(".")
        if set(ways.values()) == {REFUSED}:
            refused[domain or "ai.onnx"].append(op_type)
        elif domain != _INTERNAL_DOMAIN:
            row = f"| {op_type} | {_versions(ways)} | {_limits(rules[name])} |"
            rows[domain or "ai.onnx"].append(row)
    lines = [_INTRODUCTION.format(opset=onnx.defs.onnx_opset_version())]
    lines += ["## Refused", "", "| Domain | Operators |", "|---|---|"]
    lines += [f"| {domain} | {', '.join(refused[domain])} |" for domain in sorted(refused)]
    for domain in sorted(rows):
        lines += ["", f"## {domain}", "", "| Operator | Versions | Limits |", "|---|---|---|"]
        lines += rows[domain]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
