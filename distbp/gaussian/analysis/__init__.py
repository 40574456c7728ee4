"""What can be said of a matrix without solving with it."""
