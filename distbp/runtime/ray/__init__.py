"""The engine on Ray actors. Importing `cluster` or `limits` does not import Ray."""
