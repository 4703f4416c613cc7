"""Trying a user's module before training, so that what would train or predict wrongly is refused."""
