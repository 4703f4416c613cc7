"""Bytes on any filesystem."""
