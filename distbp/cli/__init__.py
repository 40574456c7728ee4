"""The command line: one module per command, which parses, calls the Python API and prints."""
