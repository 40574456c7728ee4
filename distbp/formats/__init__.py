"""Readers and writers. The format follows the extension, and a further ``.gz`` compresses any text format."""
