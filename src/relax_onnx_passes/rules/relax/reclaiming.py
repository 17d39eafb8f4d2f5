"""TVM's operators that no offload pass took, as the exact ones again, in ONNX's own layouts.

TVM's legalizations of them differ from ONNX: in NaN, in float16 sums, in a variance that cancels.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from tvm import relax
from tvm.relax.dpl import DFPattern, is_op, wildcard

from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.ops import operator_name
from relax_onnx_passes.emit import dims
from relax_onnx_passes.operators import normalization, pooling, quantization
from relax_onnx_passes.operators.attention import attend
from relax_onnx_passes.operators.convolution import plain_convolution
from relax_onnx_passes.rewrite.matching import Match
from relax_onnx_passes.rules.relax.half_precision import CONVOLUTIONS, POOLS
from relax_onnx_passes.rules.relax.offering import ACTIVATIONS
from relax_onnx_passes.rules.sets import reclaim
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor

Meaning = Callable[..., Tensor | None]


def _any_call(names: Iterable[str]) -> DFPattern:
    return functools.reduce(operator.or_, (is_op(n)(varg_default_wildcard=True) for n in names))


def _computed(meaning: Meaning, call: relax.Call, match: Match) -> Tensor | None:
    operands = [*map(match.value_of, call.args)]
    if not all(isinstance(x, Tensor) for x in operands):
        return None
    return meaning(call, *map(op.widened, operands))


def _reclaims(*names: str) -> Callable[[Meaning], Meaning]:
    """The function takes the call and its operands, those of half precision as float32."""

    def register(meaning: Meaning) -> Meaning:
        @reclaim.pattern(_any_call(names))
        def as_onnx_means_it(match: Match) -> Tensor | None:
            y = _computed(meaning, match.root, match)
            return None if y is None else y.astype(dtypes.from_name(match.var.ty.dtype))

        return meaning

    return register


def _ints(values: Iterable[Any]) -> list[int]:
    return [int(value) for value in values]


def _relaid(x: Tensor, layout: str, wanted: str) -> Tensor:
    return x.transpose(*map(str(layout).index, str(wanted)))


@_reclaims(*ACTIVATIONS.values())
def _activation(call: relax.Call, x: Tensor) -> Tensor:
    return next(exact for exact, name in ACTIVATIONS.items() if name == operator_name(call))(x)


@_reclaims("relax.nn.layer_norm", "relax.nn.rms_norm")
def _normalization(call: relax.Call, x: Tensor, *parameters: Tensor) -> Tensor:
    axes, epsilon = dims.axes(_ints(call.attrs.axes), x.ndim), float(call.attrs.epsilon)
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    exact = normalization.layer_norm if len(parameters) == 2 else normalization.rms_norm
    y = exact(x.transpose(*order), *parameters, axis=x.ndim - len(axes), epsilon=epsilon)
    return y.transpose(*map(order.index, range(x.ndim)))


@_reclaims("relax.nn.softmax")
def _softmax(call: relax.Call, x: Tensor) -> Tensor | None:
    if (dtype := dtypes.from_name(call.ty.dtype)) == x.dtype:
        return None
    return normalization.half_softmax(x.astype(dtype), axis=int(call.attrs.axis) % x.ndim)


@_reclaims("relax.nn.attention", "relax.nn.attention_bias")
def _attention(call: relax.Call, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor | None:
    attrs = call.attrs
    if attrs.causal_mask or attrs.window_size or not dims.is_static(q.shape[3]):
        return None
    scale = 1 / math.sqrt(q.shape[3]) if attrs.scale is None else attrs.scale.value
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return attend(q, k, v, *bias, scale=scale).transpose(0, 2, 1, 3)


@_reclaims(*POOLS)
def _pool(call: relax.Call, x: Tensor) -> Tensor | None:
    attrs, layout = call.attrs, "NC" + "DHW"[-len(call.attrs.pool_size) :]
    if sorted(attrs.layout) != sorted(layout) or sorted(attrs.out_layout) != sorted(layout):
        return None
    window = {
        "kernel_shape": _ints(attrs.pool_size),
        "strides": _ints(attrs.strides),
        "pads": _ints(attrs.padding),
        "dilations": _ints(attrs.dilation),
        "ceil_mode": int(attrs.ceil_mode),
    }
    x = _relaid(x, attrs.layout, layout)
    if "max" in operator_name(call):
        return _relaid(pooling.max_pool(x, **window), layout, attrs.out_layout)
    y = pooling.average_pool(x, count_include_pad=int(attrs.count_include_pad), **window)
    return _relaid(y, layout, attrs.out_layout)


@_reclaims("relax.max", "relax.min")
def _extreme(call: relax.Call, x: Tensor) -> Tensor:
    reduce = op.reduce_max if operator_name(call) == "relax.max" else op.reduce_min
    axes = None if call.attrs.axis is None else _ints(call.attrs.axis)
    return reduce(x, axes, call.attrs.keepdims)


@reclaim.pattern(_any_call(["relax.take"]))
def take_exactly(match: Match) -> Tensor | None:
    attrs, (x, indices) = match.root.attrs, map(match.value_of, match.root.args)
    fits = isinstance(x, Tensor) and isinstance(indices, Tensor) and attrs.axis is not None
    return op.take(x, indices, int(attrs.axis)) if fits and attrs.mode == "fast" else None


@_reclaims("relax.dequantize")
def _dequantize(call: relax.Call, x: Tensor, *parameters: Tensor) -> Tensor:
    axis = int(call.attrs.axis) % max(x.ndim, 1)
    scale, zero = (op.along(p, axis, x.ndim) if p.ndim else p for p in parameters)
    return quantization.dequantize(x, scale, zero, axis=axis, block=0)


def _product(call: relax.Call, x: Tensor, w: Tensor) -> Tensor | None:
    is_half = str(call.args[0].ty.dtype) == "float16"
    if operator_name(call) == "relax.matmul":
        if x.dtype.itemsize == 1 and w.ndim == 2 and str(call.ty.dtype) == "int32":
            return quantization.integer_matmul(x, w, None, None)
        return x @ w if is_half else None
    attrs, spatial = call.attrs, "DHW"[2 - x.ndim :]
    layouts = [str(attrs.data_layout), str(attrs.kernel_layout), str(attrs.out_layout)]
    wanted = ["NC" + spatial, "OI" + spatial, "NC" + spatial]
    if [*map(sorted, layouts)] != [*map(sorted, wanted)] or (layouts == wanted and not is_half):
        return None
    y = plain_convolution(
        _relaid(x, layouts[0], wanted[0]),
        _relaid(w, layouts[1], wanted[1]),
        group=int(attrs.groups),
        strides=_ints(attrs.strides),
        pads=_ints(attrs.padding),
        dilations=_ints(attrs.dilation),
    )
    return _relaid(y, wanted[2], layouts[2])


_reclaims("relax.matmul", *CONVOLUTIONS)(_product)

_sums, _bias = _any_call(["relax.matmul", *CONVOLUTIONS]), wildcard()


@reclaim.pattern(is_op("relax.add")(_sums, _bias).has_dtype("float16"))
def round_after_the_bias(match: Match) -> Tensor | None:
    if not match.is_private(_sums) or (y := _computed(_product, match.call(_sums), match)) is None:
        return None
    return (y + op.widened(match[_bias])).astype("float16")
