"""The commands around a run: help, init, check, sweep and report."""
