"""Makes Triton's interpreter several times faster, without changing what it computes."""

import dataclasses
import os


def interpret_kernels():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    try:
        import triton.language as tl
        from triton.runtime import interpreter
    except ImportError:
        return
    # Overflow checks are computed for every integer operation, and looked at only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # A comparison's result has its operands' type, so a broadcast makes numbers of it. Triton 3.9 refuses such a mask.
    splat = builder.create_splat

    def splat_keeping_booleans(shape, scalar):
        return splat(shape, interpreter.TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    builder.create_splat = splat_keeping_booleans

    # The language is patched anew at every call of a helper function. Once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        language = function.__globals__.get("tl") is tl
        if language not in patched:
            patched.add(language)
            return patch(function)
        return None

    def fresh_launch(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch
