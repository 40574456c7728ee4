"""Most probable assignments: reweighted min-sum on pairwise models, with a lower bound."""
