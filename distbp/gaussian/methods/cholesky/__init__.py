"""Exact Gaussian message passing on a supernode tree: multifrontal elimination and selected inversion."""
