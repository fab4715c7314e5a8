"""The road from text to tokens, and the engines that run a model on tokens."""
