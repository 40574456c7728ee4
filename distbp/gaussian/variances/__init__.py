"""Variances, samples and posteriors of Gaussian fields."""
