"""Conjugate gradients around message passing on a hierarchy of coarse graphs."""
