"""The vector unit that kernels are tiled for."""

from dataclasses import dataclass

import tvm

from relax_onnx_passes.targets.cpu.arithmetic import Arithmetic


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    pairs: Arithmetic  # multiplies 16-bit integers, two to a lane
    quads: Arithmetic | None = None  # multiplies bytes, four to a lane, without saturating

    @staticmethod
    def of(target: tvm.target.Target) -> "Machine":
        def has(feature: str) -> bool:
            return bool(tvm.target.codegen.target_has_features(feature, target))

        portable = Arithmetic("int16", "int16")
        triple = str(target.attrs.get("mtriple", ""))
        if triple.startswith(("aarch64", "arm64")):
            dot = Arithmetic("int8", "int8", "aarch64.neon.sdot") if has("dotprod") else None
            return Machine(16, 32, portable, dot)
        if not has("sse2"):
            return Machine(16, 16, portable)
        width, registers = (64, 32) if has("avx512bw") else (32 if has("avx") else 16, 16)
        if has("avx512vnni") or has("avxvnni"):
            pairs = Arithmetic("int16", "int16", f"x86.avx512.vpdpwssd.{8 * width}")
            quads = Arithmetic("uint8", "int8", f"x86.avx512.vpdpbusd.{8 * width}")
            return Machine(width, registers, pairs, quads)
        # The byte product that these have, vpmaddubsw, saturates.
        names = {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}
        name = names[width] if has("avx2") or width == 16 else None
        return Machine(width, registers, Arithmetic("int16", "int16", name, accumulates=False))

    def lanes(self, dtype: str = "float32") -> int:
        """Elements in a vector. Narrower types count as 32 bits, since they mix with floats."""
        return self.vector_bytes * 8 // max(32, tvm.DataType(dtype).bits)
