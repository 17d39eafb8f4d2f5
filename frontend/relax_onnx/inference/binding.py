"""Values and I/O binding, on NumPy arrays."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relax_onnx_passes import OnnxError
from relax_onnx_passes.dialect import dtypes
from relax_onnx_passes.dialect.signature import STRING, ValueType


class OrtValue:
    """A feed or a result. It shares the memory of the array that it wraps."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(array)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> Any:
        return self._value

    def update_inplace(self, data: Any) -> None:
        _copy(unwrapped(data), self._value, "the value")

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def data_type(self) -> str:
        return str(ValueType(STRING if self._value.dtype.kind in "OSU" else self._value.dtype.name))

    def element_type(self) -> int:
        return dtypes.to_code(self._value.dtype)

    def data_ptr(self) -> int:
        return int(self._value.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return int(self._value.nbytes)

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._value, dtype, copy=copy)


def unwrapped(value: Any) -> Any:
    """The array in an `OrtValue`, ours or ONNX Runtime's. Anything else stays as it is."""
    return value.numpy() if hasattr(value, "is_sparse_tensor") else value


class IOBinding:
    """Inputs are read where they lie. An output with a buffer of its own is copied into it."""

    def __init__(self, session: Any) -> None:
        self._inputs = {arg.name for arg in session.get_inputs()}
        self._inputs |= {arg.name for arg in session.get_overridable_initializers()}
        self._outputs = {arg.name for arg in session.get_outputs()}
        self.feeds: dict[str, Any] = {}
        self.buffers: dict[str, np.ndarray | None] = {}
        self._kept: dict[str, Any] = {}  # ONNX Runtime's values, whose memory the buffers are
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._inputs:
            raise OnnxError(
                f"the model has no input {name!r}; its inputs are {sorted(self._inputs)}"
            )
        self.feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
        elif element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if name not in self._outputs:
            known = sorted(self._outputs)
            raise OnnxError(f"the model has no output {name!r}; its outputs are {known}")
        if hasattr(ortvalue, "is_sparse_tensor") and not isinstance(ortvalue, OrtValue):
            self._kept[name] = ortvalue
            ortvalue = _array_at(ortvalue.data_ptr(), ortvalue.element_type(), ortvalue.shape())
        self.buffers[name] = unwrapped(ortvalue)

    def deliver(self, results: Mapping[str, Any]) -> None:
        self._results = [
            result if (buffer := self.buffers[name]) is None else _copy(result, buffer, repr(name))
            for name, result in results.items()
        ]

    def get_outputs(self) -> list[OrtValue]:
        return [*map(OrtValue, self._results)]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return copy.deepcopy(self._results)

    def clear_binding_inputs(self) -> None:
        self.feeds.clear()

    def clear_binding_outputs(self) -> None:
        self.buffers.clear()
        self._kept.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """The CPU needs none."""

    def synchronize_outputs(self) -> None:
        """The CPU needs none."""


def is_same_memory(a: object, b: object) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return False
    return a is b or (a.ctypes.data, a.shape, a.strides) == (b.ctypes.data, b.shape, b.strides)


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise OnnxError(f"the device {device_type!r} is not supported here; values are on the CPU")


def _dtype(element_type: Any) -> np.dtype:
    """From NumPy's type or ONNX's code."""
    is_code = isinstance(element_type, int)
    return dtypes.from_code(element_type) if is_code else np.dtype(element_type)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    dtype = _dtype(element_type)
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise OnnxError("a buffer_ptr is null")
    memory = (ctypes.c_uint8 * size).from_address(address)
    return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)


def _copy(source: np.ndarray, buffer: np.ndarray, name: str) -> np.ndarray:
    if (source.dtype, source.shape) != (buffer.dtype, buffer.shape):
        raise OnnxError(
            f"{name} is {source.dtype}{list(source.shape)}, "
            f"but its buffer is {buffer.dtype}{list(buffer.shape)}"
        )
    if not is_same_memory(source, buffer):
        buffer[...] = source
    return buffer
