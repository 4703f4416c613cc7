"""Everything that touches fsspec: readers, prepared data, blocks, run logs and model folders."""
