"""Starting a run, its loop, and what it saves and records."""
