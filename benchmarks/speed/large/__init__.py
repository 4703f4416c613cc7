"""Large modules and data: sparse tables, a pretrained encoder, the link between machines, and streaming."""
