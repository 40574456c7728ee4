"""What the kernels of both packages stand on: the JIT wrapper, interruption and graph primitives."""

import os

if os.environ.get("NUMBA_DISABLE_JIT", "").strip() not in ("", "0"):
    raise ImportError(
        "NUMBA_DISABLE_JIT is set, but these kernels use pointers and machine instructions, and run only "
        "compiled. Unset it, or set it to 0",
        name="numba",
    )
