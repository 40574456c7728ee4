"""The table kernels that every join-graph method runs on."""
