"""Marginals: the block program, and the choice and running of plans."""
