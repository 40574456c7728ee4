"""Linear systems that no one process holds: each actor builds or reads its own rows."""
