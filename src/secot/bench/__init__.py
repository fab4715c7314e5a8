"""Our speed beside that of a well-tuned peer."""
