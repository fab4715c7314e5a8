"""What an expert would write with TRL, vLLM or transformers. No peer imports the rest of secot.

A peer is handed a task as a trainer is handed a reward: as prompts, and as functions on text.
"""
