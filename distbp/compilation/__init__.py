"""Compiling ahead of use, by small calls that between them reach every variant of every kernel.

A module's `EXERCISES` may run in any order, each in any process. The longest come first.
"""
