"""Exact marginals of large models: within a memory limit, and across actors."""
