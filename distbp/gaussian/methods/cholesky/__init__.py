"""Exact Gaussian message passing on a cluster tree: multifrontal elimination and selected inversion."""
