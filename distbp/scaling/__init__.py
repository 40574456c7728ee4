"""Scaling studies: a TOML description becomes cases, a table of their figures, and pictures."""
