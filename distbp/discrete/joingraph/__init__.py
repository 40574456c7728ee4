"""The join-graph engine: sum-product and max-product on clusters of tables, exact or within an i-bound."""
