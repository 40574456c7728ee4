"""From a simplified model to what will be run on it: orders, plans, their costs, and budgets."""
