"""Plain PyTorch: features, networks, optimizers, partitions and metrics."""
