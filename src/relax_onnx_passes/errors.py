"""The one exception that the project raises."""

import tvm_ffi


class OnnxError(Exception):
    """A model, node or input that is invalid or unsupported. The message names it."""


# Keeps the class when an error crosses the pass manager or leaves a compiled check.
tvm_ffi.register_error("OnnxError", OnnxError)
# Ctrl-C in a pass would otherwise come out of it as a RuntimeError.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)
tvm_ffi.register_error("SystemExit", SystemExit)
