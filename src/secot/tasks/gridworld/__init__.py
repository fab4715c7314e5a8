"""Gridworld: find the shortest way from one corner to the other."""
