"""A reader for each file format. They are listed in `readers.py`."""
