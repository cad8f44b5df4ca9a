"""The clients, and each call from its arguments to its result."""
