"""Filesystems, logs and leases, and the runs, models and registry that are kept in them."""
