"""SFT and GRPO on the trainers of TRL."""
