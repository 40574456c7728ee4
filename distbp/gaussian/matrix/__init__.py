"""One distributed matrix: where its rows come from, who owns them, and what is known of them."""
