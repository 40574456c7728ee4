"""Exact answers by bucket elimination in one kernel, for many cases, long chains and samples."""
