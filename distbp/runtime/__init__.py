"""The block protocol, the coordinator, and the engines that run block programs."""
