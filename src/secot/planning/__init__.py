"""Formulas for what a job costs, from the shape of its model alone."""
