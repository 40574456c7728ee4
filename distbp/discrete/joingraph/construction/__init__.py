"""The constructions of join-graphs, over scopes alone."""
