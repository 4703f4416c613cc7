"""A task's files, its holdout, and its prepared data."""
