"""Starting a run, saving it and resuming it."""
