"""Belief propagation that stores nothing but its messages, for pairwise and structured factors."""
