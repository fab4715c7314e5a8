"""What runs a model on tokens: the interface, each engine, and the function that opens one."""
