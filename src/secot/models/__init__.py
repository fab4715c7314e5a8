"""A model's files, the road from text to tokens, and packed attention."""
