"""The most probable assignment of a model with factors of any size, on the table kernels."""
