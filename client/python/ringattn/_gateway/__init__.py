"""The HTTP front, which turns text into ringattn.v1 calls."""
