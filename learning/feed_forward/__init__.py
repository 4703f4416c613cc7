"""What the builder adds to a module: its loss, metrics and starting weights, and its way to the workers."""
