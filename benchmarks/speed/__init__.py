"""The sections of docs/speed.md. Each measures what it says, and returns its part of the page."""
