"""Search trees, and the algorithms that grow them."""
