"""A run in the store: its commits, its checkpoints and what its jobs exchange."""
