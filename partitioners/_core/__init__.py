"""What the kernels of both packages stand on: the JIT wrapper, interruption and graph primitives."""
