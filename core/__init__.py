"""Errors, limits, seeds and other parts that know nothing of training."""
