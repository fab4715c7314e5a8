"""Splits, and the data sets built from them."""
