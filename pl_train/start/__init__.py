"""Chooses the run directory and the checkpoint that a command starts from, before anything is built."""
