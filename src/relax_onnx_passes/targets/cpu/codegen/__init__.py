"""From fused kernels to machine code, quickly."""
