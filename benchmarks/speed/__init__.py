"""The sections of docs/benchmarks.md. Each measures what it says, and returns its part of the page."""
