"""Readers and writers. The format follows the extension, and ``.gz``, ``.xz`` or ``.bz2`` compresses text."""
