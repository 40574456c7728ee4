"""Pure graph work: blocks and their quality, matching, and elimination orders."""

from partitioners.blocks import METHODS, partition
from partitioners.graph import PartitionError
from partitioners.quality import Partition

__all__ = ["METHODS", "Partition", "PartitionError", "partition"]
