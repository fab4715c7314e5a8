"""ProntoQA: deduce a property from a chain of rules."""
