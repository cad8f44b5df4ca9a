"""Starting and checking a service on this host."""
