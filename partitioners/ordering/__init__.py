"""Elimination orders, for sparse matrices and for discrete models."""
