"""A model learns from its own accepted answers, on problems just within its reach."""
