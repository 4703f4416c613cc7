"""FeedForward and its builder."""
