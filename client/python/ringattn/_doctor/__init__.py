"""`ringattn doctor --server`: measures a running service, and judges what it measured."""
