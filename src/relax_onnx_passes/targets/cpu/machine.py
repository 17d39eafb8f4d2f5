"""The vector unit that kernels are tiled for."""

from dataclasses import dataclass

import tvm


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int

    @staticmethod
    def of(target: tvm.target.Target) -> "Machine":
        if str(target.attrs.get("mtriple", "")).startswith(("aarch64", "arm64")):
            return Machine(vector_bytes=16, registers=32)
        for feature, machine in (("avx512f", Machine(64, 32)), ("avx", Machine(32, 16))):
            if tvm.target.codegen.target_has_features(feature, target):
                return machine
        return Machine(vector_bytes=16, registers=16)

    def lanes(self, dtype: str = "float32") -> int:
        """Elements in a vector. Narrower types count as 32 bits, since they mix with floats."""
        return self.vector_bytes * 8 // max(32, tvm.DataType(dtype).bits)
