"""The one forward sweep that every pass is: each binding is rewritten by a rule, or kept."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import onnx
import tvm
import tvm_ffi
from tvm import relax

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.bodies import expand_body, has_body
from relax_onnx_passes.dialect.ops import (
    PREFIX,
    SUBGRAPH_ATTRIBUTE,
    RawCall,
    find_schema,
    is_raw,
    node_name,
    operator_name,
)
from relax_onnx_passes.dialect.signature import Signature
from relax_onnx_passes.emit import dims
from relax_onnx_passes.emit.builder import Builder, Origin, current, rebind, substitute
from relax_onnx_passes.errors import OnnxError
from relax_onnx_passes.flow import boundary, variants
from relax_onnx_passes.rewrite import invocation
from relax_onnx_passes.rewrite.matching import Dataflow, Match, depth_of
from relax_onnx_passes.rewrite.rule import Rule
from relax_onnx_passes.rewrite.sharing import lower_once
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tensor.values import Subgraph, Unsettled, Value, element_type

Environment = dict[relax.Var, Any]  # to a Value, or to a tuple of them

_SWEEP: ContextVar[Sweep] = ContextVar("sweep")
_HISTORY: ContextVar[list[tuple[str, str]] | None] = ContextVar("history", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[str, str]]]:
    """Collect a (node, rule) pair for each rewrite inside the block."""
    history: list[tuple[str, str]] = []
    token = _HISTORY.set(history)
    try:
        yield history
    finally:
        _HISTORY.reset(token)


def node(op: str, opset: int, *inputs: Value | None, outputs: int = 1, **attributes: Any) -> Any:
    """What the ONNX operator `op`, as `opset` defines it, gives for these inputs.

    A pass that has a rule for it applies that rule; any other emits a raw call.
    """
    schema = find_schema(op, opset)
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    given = {name: value for name, value in attributes.items() if value is not None}
    version = schema.since_version if schema else opset
    raw = RawCall(op, version, current().origin.name, [], given, outputs)
    results = _SWEEP.get().apply(raw, list(inputs))
    return results[0] if outputs == 1 else results


class _LocatedError(OnnxError):
    """An error that names its node already."""


class Sweep:
    """Applies `rules` to a module. With `lower_all`, no raw call may be left."""

    def __init__(self, mod: tvm.IRModule, rules: Iterable[Rule], lower_all: bool = False) -> None:
        self._mod = mod
        self._lower_all = lower_all
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            for root in rule.roots():
                self._rules[root].append(rule)
        self._module = relax.BlockBuilder(mod)
        self._dataflow: Dataflow

    def run(self) -> tvm.IRModule:
        token = _SWEEP.set(self)
        try:
            for name, function in self._mod.functions_items():
                if isinstance(function, relax.Function) and self._concerns(function):
                    self._module.update_func(name, self._function(name.name_hint, function))
        except _LocatedError as error:
            raise OnnxError(str(error)) from error.__cause__
        finally:
            _SWEEP.reset(token)
        return self._module.finalize()

    def covers(self, raw: RawCall) -> bool:
        rules = self._rules.get(PREFIX + raw.op, ())
        return any(raw.version in rule.versions for rule in rules) or (
            has_body(raw.schema) and not raw.subgraphs
        )

    def _concerns(self, function: relax.Function) -> bool:
        values = relax.analysis.get_var2val(function).values()
        if self._lower_all:  # subgraphs are lowered where they are used
            narrow = any(_has_narrow_type(x) for x in [*function.params, *values])
            return not is_subgraph(function) and (narrow or any(map(is_raw, values)))
        return any(operator_name(value) in self._rules for value in values)

    def _function(self, name: str, function: relax.Function) -> relax.Function:
        self._dataflow = Dataflow(self._mod, function)
        declared = list(function.params)
        params = [*map(boundary.lowered_parameter, declared)] if self._lower_all else declared
        with Builder(self._module, params).active() as builder:
            env: Environment = {}
            signature = Signature.of(self._mod) if name == "main" else None
            if self._lower_all:
                ports = dict(enumerate(signature.inputs if signature else ()))
                for position, (param, old) in enumerate(zip(params, declared)):
                    env[old] = boundary.enter(param, old, ports.get(position))
            elif is_subgraph(function):  # its parameters' types are hints
                env = {param: Unsettled(param) for param in params}
            result = self._sequence(function.body, env)
            builder.origin = Origin("outputs")
            outputs = signature.outputs if signature else ()
            expr = boundary.leave(result, outputs) if self._lower_all else _expr_of(result)
            return builder.function(params, expr, function.is_pure, function.attrs)

    def _sequence(self, body: relax.SeqExpr, env: Environment) -> Any:
        for block in body.blocks:
            in_dataflow = isinstance(block, relax.DataflowBlock)
            for binding in block.bindings:
                self._binding(binding, env, in_dataflow)
        return self._value(body.body, env)

    def _value(self, expr: relax.Expr, env: Environment) -> Any:
        if isinstance(expr, relax.Var) and expr in env:
            return env[expr]
        if isinstance(expr, relax.Tuple):
            return tuple(self._value(item, env) for item in expr.fields)
        ty = expr.ty
        exact = isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)
        if not exact or (not self._lower_all and _has_narrow_type(expr)):
            return Unsettled(expr)
        value = Tensor.of(expr)
        if isinstance(expr, relax.Var):
            env[expr] = value
        return value

    def _binding(self, binding: relax.Binding, env: Environment, in_dataflow: bool) -> None:
        var, expr = binding.var, binding.value
        result = None
        if isinstance(binding, relax.MatchCast):
            pass
        elif isinstance(expr, relax.TupleGetItem):
            if isinstance(source := env.get(expr.tuple_value), tuple):
                result = source[expr.index]
        elif isinstance(expr, relax.Var | relax.Tuple) or dtypes.is_constant(expr):
            result = self._value(expr, env)
        elif (name := operator_name(expr)).startswith(PREFIX):
            if self._lower_all or name in self._rules:
                result = self._raw_call(expr, env)
        elif name in self._rules:
            result = self._pattern(var, expr, name, env)
        if result is None:
            self._keep(binding, env, in_dataflow)
        else:
            env[var] = result

    def _keep(self, binding: relax.Binding, env: Environment, in_dataflow: bool) -> None:
        builder, var, expr = current(), binding.var, binding.value
        original = var
        reads = relax.analysis.free_vars(expr)
        if isinstance(expr, relax.If):
            branches = [self._branch(b, env) for b in (expr.true_branch, expr.false_branch)]
            expr = relax.If(_expr_of(self._value(expr.cond, env)), *branches)
        else:
            moved = {read: _expr_of(env[read]) for read in reads if read in env}
            if any(not old.same_as(new) for old, new in moved.items()):
                expr = substitute(expr, moved)
        if not expr.same_as(binding.value):
            expr = self._module.normalize(expr)
            same_type = tvm_ffi.structural_equal(expr.ty, var.ty)
            if not same_type and not isinstance(binding, relax.MatchCast):
                var = type(var)(var.name, expr.ty, var.span)
                env[original] = self._value(var, env)
            binding = rebind(binding, var, expr)
        builder.keep(binding, in_dataflow)
        if is_raw(expr) or any(isinstance(env.get(read), _Hinted) for read in reads):
            env[original] = _Hinted(var)

    def _branch(self, body: relax.SeqExpr, env: Environment) -> relax.SeqExpr:
        outer = current()
        with outer.branch().active() as builder:
            result = builder.finish(_expr_of(self._sequence(body, env)))
        outer.has_effects |= builder.has_effects
        return result

    def _pattern(self, var: relax.Var, call: relax.Call, name: str, env: Environment) -> Any:
        for rule in self._rules[name]:
            window = self._dataflow.window(var, depth_of(rule.pattern))
            if (parts := rule.pattern.extract_matched_expr(call, window)) is None:
                continue
            match = Match(
                var, dict(parts.items()), window, self._dataflow, lambda e: self._value(e, env)
            )
            with self._at(Origin(name, node_name(var))):
                if (result := rule.function(match)) is not None:
                    _record(rule.name)
                    return result
        return None

    def _raw_call(self, call: relax.Call, env: Environment) -> Any:
        raw = RawCall.from_call(call)
        inputs = [None if x is None else self._value(x, env) for x in raw.inputs]
        captures = [self._value(x, env) for x in raw.captures]
        # The builder also holds the subgraphs of the function bodies that have been expanded.
        functions = {name: self._module.get()[var] for name, var in raw.subgraphs.items()}
        subgraphs = {name: self._subgraph(body, captures) for name, body in functions.items()}
        hints = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
        with self._at(Origin(raw.op, raw.name)):
            rewrite = functools.partial(self._rewrite, raw, call, inputs, subgraphs)
            results = lower_once(raw, inputs, rewrite) if self._lower_all else rewrite()
        if results is None:
            return None
        results = tuple(map(_with_hint, results, hints))
        return results[0] if raw.outputs == 1 else results

    def apply(self, raw: RawCall, inputs: list[Value | None]) -> tuple[Value, ...]:
        """The outputs of a node that a rule asks for."""
        stand_in = raw.to_call(relax.AnyType())
        if (results := self._rewrite(raw, stand_in, inputs, {})) is not None:
            return results
        builder = current()
        raw.inputs = [None if x is None else x.expr for x in inputs]
        if raw.outputs == 1:
            return (_Hinted(builder.emit(raw.to_call(_first_input_hint(raw, inputs)))),)
        var = builder.emit(raw.to_call(relax.TupleType([relax.AnyType()] * raw.outputs)))
        return tuple(_Hinted(builder.emit(relax.TupleGetItem(var, i))) for i in range(raw.outputs))

    def _rewrite(
        self,
        raw: RawCall,
        call: relax.Call,
        inputs: list[Value | None],
        subgraphs: dict[str, Subgraph],
    ) -> tuple[Value, ...] | None:
        return variants.lower_each(
            raw.op, inputs, lambda ranked: self._rewrite_ranked(raw, call, ranked, subgraphs)
        )

    def _rewrite_ranked(
        self,
        raw: RawCall,
        call: relax.Call,
        inputs: list[Value | None],
        subgraphs: dict[str, Subgraph],
    ) -> tuple[Value, ...] | None:
        settled = not any(isinstance(x, Unsettled) for x in inputs)
        for rule in self._rules.get(PREFIX + raw.op, ()):
            usable = raw.version in rule.versions and (settled or not rule.needs_shapes)
            if usable and rule.pattern.match(call):
                invocation.validate(raw, inputs)
                if (results := invocation.invoke(rule, raw, inputs, subgraphs)) is not None:
                    _record(rule.name)
                    return results
        if not self._lower_all:
            return None
        if not (settled and has_body(raw.schema)) or subgraphs:
            raise OnnxError(f"no rule covers {raw.describe()} on {inputs}")
        invocation.validate(raw, inputs)
        body = expand_body(
            raw, [None if x is None else _onnx_type(x) for x in inputs], self._module
        )
        _record("function body")
        return self._subgraph(body, [])(*(x for x in inputs if x is not None))

    def _subgraph(self, function: relax.Function, captures: list[Value]) -> Subgraph:
        params = list(function.params)
        count = len(params) - len(captures)

        def inline(inputs: list[Value]) -> tuple[Value, ...]:
            dims.require(
                len(inputs) == count, f"a subgraph takes {count} inputs, not {len(inputs)}"
            )
            return self._sequence(function.body, dict(zip(params, [*inputs, *captures])))

        return Subgraph([getattr(param.ty, "ndim", -1) for param in params[:count]], inline)

    @contextlib.contextmanager
    def _at(self, origin: Origin) -> Iterator[None]:
        """Attribute what is emitted, and whatever goes wrong, to one node."""
        builder = current()
        outer, builder.origin = builder.origin, origin
        try:
            yield
        except _LocatedError:
            raise
        except OnnxError as error:
            raise _LocatedError(f"{origin}: {error}") from error.__cause__
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise _LocatedError(f"{origin}: cannot be lowered: {reason}") from error
        finally:
            builder.origin = outer


class _Hinted(Unsettled):
    """A value that depends on a raw call, so that its Relax type is only a hint."""


def is_subgraph(function: tvm.ir.BaseFunc) -> bool:
    return bool(function.attrs) and SUBGRAPH_ATTRIBUTE in function.attrs


def _record(rule: str) -> None:
    if (history := _HISTORY.get()) is not None:
        history.append((str(current().origin), rule))


def _expr_of(value: Any) -> relax.Expr:
    return relax.Tuple([*map(_expr_of, value)]) if isinstance(value, tuple) else value.expr


def _has_narrow_type(expr: relax.Expr) -> bool:
    name = str(expr.ty.dtype) if isinstance(expr.ty, relax.TensorType) else ""
    return name in dtypes.NAMES and dtypes.is_narrow(dtypes.from_name(name))


def _with_hint(value: Value, hint: tvm.ir.Type) -> Value:
    """Let the raw call that replaces another keep that one's hint."""
    return _Hinted(current().retype(value.expr, hint)) if isinstance(value, _Hinted) else value


def _first_input_hint(raw: RawCall, inputs: list[Value | None]) -> tvm.ir.Type:
    """A tensor of the first input's element type, where the schema says that the output is one."""
    schema = raw.schema
    if (
        schema
        and inputs
        and inputs[0] is not None
        and schema.inputs[0].type_str == schema.outputs[0].type_str
    ):
        if dtype := element_type(inputs[0]):
            return relax.TensorType(None, dtype.name)
    return relax.AnyType()


def _onnx_type(value: Value) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        raise OnnxError(f"an input cannot be {value}")
    shape = [dim if dims.is_static(dim) else None for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(dtypes.to_code(value.dtype), shape)
