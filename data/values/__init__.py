"""Rows and cells, and how numbers, dates and durations are written in them."""
