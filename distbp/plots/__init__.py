"""Pictures of runs and results, with Matplotlib (the extra ``plot``).

Each function draws into the axes `ax`, or into a new figure, and returns the figure. None touches pyplot's
state, so they work without a display; `save` writes a figure to a file.
"""

from distbp.plots.canvas import save
from distbp.plots.discrete import join_graph, marginals
from distbp.plots.fields import field, labelling, partition
from distbp.plots.runs import activity, history, overview

__all__ = [
    "activity",
    "field",
    "history",
    "join_graph",
    "labelling",
    "marginals",
    "overview",
    "partition",
    "save",
]
