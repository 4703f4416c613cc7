"""The files of a task of type torch: their hashes, local copies and holdout."""
