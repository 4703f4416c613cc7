"""Which row is which: keys, how rows differ from those of an earlier model, and which are held out."""
