"""Showing a run to people and to other tools."""
