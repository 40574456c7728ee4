"""Marginal MAP: the most probable states of some variables, with all the others summed out."""
