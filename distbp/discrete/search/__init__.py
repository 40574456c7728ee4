"""The anytime search for the least energy: a first assignment, neighbourhoods, and proofs."""
