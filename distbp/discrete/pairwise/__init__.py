"""Pairwise energies, minimised by tree-reweighted min-sum (TRW-S) and local search."""
