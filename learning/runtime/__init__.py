"""Devices, and importing a user's code."""
