"""Exercises for what both families use: partitioners, and the reading of large files."""

import distbp
import partitioners


def large_partition() -> None:
    partitioners.partition(distbp.gallery.shuffled2d(360).matrix(), 2)


def large_file() -> None:
    from distbp.formats.numbers import SCANNER_FROM, parse_numbers

    parse_numbers("1 " * SCANNER_FROM, "")


EXERCISES = (large_partition, large_file)
