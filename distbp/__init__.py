"""Distributed message passing for sparse linear systems, Gaussian fields and discrete graphical models."""

import logging

import lazy_loader

__version__ = "0.1.0"

# The public names stand in the stub beside this file. Each loads on first use, so that a program pays only
# for the imports of the solvers it calls.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# A star import must not need Matplotlib.
__all__.remove("plots")

logging.getLogger(__name__).addHandler(logging.NullHandler())
