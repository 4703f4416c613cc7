"""Prefect tasks, and the engines that carry their work to worker processes."""
