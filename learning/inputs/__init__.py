"""Each kind of input: what is fitted to it, and its layers."""
