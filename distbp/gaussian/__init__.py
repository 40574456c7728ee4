"""Sparse positive definite systems and Gaussian random fields."""
