"""Where exact marginals are out of reach: certain bounds on log Z, and estimates that improve with time."""
