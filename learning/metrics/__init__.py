"""Pooled counts, the metrics that follow from them, and the best epoch."""
