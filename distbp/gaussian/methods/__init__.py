"""The ways to solve A x = b."""
