"""Teach language models to search, and measure how far that carries them."""

__version__ = "0.1.0"
