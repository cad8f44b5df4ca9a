"""How an Attend's tensors travel between a client and the ranks."""
