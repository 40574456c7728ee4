"""Bayesian and Markov networks, their evidence, and their simplification."""
