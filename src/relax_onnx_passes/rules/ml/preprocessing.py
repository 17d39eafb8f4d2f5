"""Scalers, imputers and encoders. Strings reach them as codes: see `dialect.strings`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from relax_onnx_passes.emit import dims
from relax_onnx_passes.errors import OnnxError
from relax_onnx_passes.rules.ml.scores import as_rows
from relax_onnx_passes.rules.nn.normalization import lp_norm
from relax_onnx_passes.rules.sets import lower
from relax_onnx_passes.tensor import op
from relax_onnx_passes.tensor.core import Tensor
from relax_onnx_passes.tir import loops
from relax_onnx_passes.tir import scalar as sc

_MAX_TABLE_SPAN = 1 << 12  # of integer keys that are looked up directly, however few they are


def _per_feature(values: Sequence[float], x: Tensor, name: str) -> Tensor:
    """An attribute with one value, or one for each feature."""
    vector = op.constant(np.array(values), x.dtype)
    return vector.reshape(()) if len(values) == 1 else op.conform(vector, x.shape[-1:], name)


@lower("ai.onnx.ml.Scaler", 1, 1)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.is_float else x.astype(np.float32)
    y = (x - _per_feature(offset, x, "offset")) * _per_feature(scale, x, "scale")
    return y.astype(np.float32)


@lower("ai.onnx.ml.Normalizer", 1, 1)
def normalizer(x: Tensor, *, norm: Literal["MAX", "L1", "L2"]) -> Tensor:
    op.require(x.ndim in (1, 2), f"the input is {x}, but must have rank 1 or 2")
    x = x if x.is_float else x.astype(np.float32)
    if norm == "MAX":
        top = op.reduce_max(x, -1, keepdims=True)
        return (x / op.where(op.equal(top, 0), 1, top)).astype(np.float32)
    return lp_norm(x, axis=-1, p=1 if norm == "L1" else 2).astype(np.float32)


@lower("ai.onnx.ml.Binarizer", 1, 1)
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return ((x if x.is_float else x.astype(np.float64)) > threshold).astype(x.dtype)


@lower("ai.onnx.ml.Imputer", 1, 1)
def imputer(
    x: Tensor,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Tensor:
    values = imputed_value_floats if x.is_float else imputed_value_int64s
    op.require(len(values) > 0, f"it has no imputed values for {x.dtype}")
    replaced = replaced_value_float if x.is_float else replaced_value_int64
    is_missing = op.isnan(x) if np.isnan(replaced) else op.equal(x, replaced)
    return op.where(is_missing, _per_feature(values, x, "the list of imputed values"), x)


@lower("ai.onnx.ml.ArrayFeatureExtractor", 1, 1)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    op.require(x.ndim > 0, "the input must not be a scalar")
    indices = indices.reshape([indices.size])
    op.require((indices >= 0) & (indices < x.shape[-1]), "an index is out of range")
    return op.take(x if x.ndim > 1 else op.expand_dims(x, 0), indices, -1)


@lower("ai.onnx.ml.FeatureVectorizer", 1, 1)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input is cut, or padded with zeros, to its width."""
    op.require(len(inputdimensions) == len(inputs), "inputdimensions must hold each input's width")

    def columns(x: Tensor, width: int) -> Tensor:
        x = as_rows(x) if x.ndim < 2 else x.reshape([x.shape[0], dims.product(x.shape[1:])])
        return op.pad(x.astype(np.float32), [0, 0], [0, width - x.shape[1]])

    return op.concat([*map(columns, inputs, inputdimensions)], 1)


@lower("ai.onnx.ml.OneHotEncoder", 1, 1)
def one_hot_encoder(x: Tensor, *, zeros: int, cats_int64s: Sequence[int] = ()) -> Tensor:
    op.require(len(cats_int64s) > 0, "it has no categories")
    columns = np.arange(len(cats_int64s))
    column = _mapped(x.astype(np.int64), np.array(cats_int64s, np.int64), columns, -1)
    if not zeros:
        op.require(column >= 0, "the input holds an unknown category")
    return op.equal(op.expand_dims(column, -1), op.constant(columns)).astype(np.float32)


@lower("ai.onnx.ml.LabelEncoder", 2, 4)
def label_encoder(
    x: Tensor,
    *,
    default_float: float,
    default_int64: int,
    default_string: str,  # of string values, which have become codes
    default_tensor: np.ndarray | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_int64s: Sequence[int] | None = None,
    keys_tensor: np.ndarray | None = None,
    values_floats: Sequence[float] | None = None,
    values_int64s: Sequence[int] | None = None,
    values_tensor: np.ndarray | None = None,
) -> Tensor:
    keys = _only_one("keys", keys_floats, keys_int64s, keys_tensor)
    values = _only_one("values", values_floats, values_int64s, values_tensor)
    op.require(keys.dtype == x.dtype, f"the keys are {keys.dtype}, but the input is {x}")
    op.require(len(keys) == len(values), f"it has {len(keys)} keys, but {len(values)} values")
    default = default_float if values.dtype.kind == "f" else default_int64
    return _mapped(x, keys, values, default if default_tensor is None else default_tensor.item())


def _only_one(name: str, floats: Any, int64s: Any, tensor: np.ndarray | None) -> np.ndarray:
    forms = ((floats, np.float32), (int64s, np.int64), (tensor, None))
    given = [np.asarray(values, dtype).ravel() for values, dtype in forms if values is not None]
    if len(given) != 1:
        raise OnnxError(f"exactly one of the attributes {name}_* must be set")
    return given[0]


def _mapped(x: Tensor, keys: np.ndarray, values: np.ndarray, default: float) -> Tensor:
    """The value of each element's last key. NaN is a key like any other."""
    keys, last = np.unique(keys[::-1], return_index=True)
    values = values[::-1][last]
    if len(keys) == 0:
        return op.full(x.shape, default, values.dtype)
    if x.is_float:
        if np.isnan(keys[-1]):
            return op.where(op.isnan(x), values[-1], _mapped(x, keys[:-1], values[:-1], default))
    elif (span := int(keys[-1]) - int(keys[0]) + 1) <= max(_MAX_TABLE_SPAN, 4 * len(keys)):
        x, low, high = x.astype(np.int64), int(keys[0]), int(keys[-1])
        table = np.full(span + 1, default, values.dtype)
        table[keys.astype(np.int64) - low] = values
        return op.take(op.constant(table), op.where((x >= low) & (x <= high), x - low, span), 0)
    position = _last_not_above(op.constant(keys), x)
    is_found = op.equal(op.take(op.constant(keys), position, 0), x)
    return op.where(is_found, op.take(op.constant(values), position, 0), default)


def _last_not_above(keys: Tensor, x: Tensor) -> Tensor:
    """For each element the last position of the sorted `keys` that is not above it, or else 0."""
    (count,) = keys.shape

    def search(y: loops.Buffer) -> None:
        with loops.parallel(x.shape) as i:
            found, step = loops.variable(0), loops.variable(1 << count.bit_length())
            with loops.loop(count.bit_length()):
                step.value >>= 1
                further = loops.let(sc.minimum(found.value + step.value, count - 1))
                found.value = sc.select(keys[further] <= x[i], further, found.value)
            y[i] = found.value

    return op.procedure([(x.shape, np.int64)], search)[0]


@lower("ai.onnx.ml.ZipMap", 1, 1)
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Tensor:
    """The matrix as it is. A session makes a dict of each row.

    Limit: its result must be an output of the model.
    """
    x, width = as_rows(x), len(classlabels_int64s or classlabels_strings)
    return op.conform(x, [x.shape[0], width], "the input")
