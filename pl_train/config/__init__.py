"""Files and flags in, one checked config out."""
