"""Reachability: exact for the synthetic MDP, measured for real models."""
