"""Figures, tables and pages, made from saved records alone."""
