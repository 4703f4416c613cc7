"""A user's own module: its methods, its items, and the state that it keeps."""
