"""Searches that need a model. Each is a generator of requests, and one driver batches them."""
