"""A replica's steps."""
