"""The commands around a run: help, init, check and sweep."""
