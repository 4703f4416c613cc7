"""A task of type torch: its files, its items, and the module that reads them."""
