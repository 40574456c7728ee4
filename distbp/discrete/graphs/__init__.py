"""Join-graphs: their constructions, over scopes alone, and their inspection."""
