"""The flat vector of weights, and how the replicas' gradients are combined."""
