"""The linear methods, each of which `distbp.gaussian.method_table` lists."""
