"""Inputs and targets joined into one network."""
