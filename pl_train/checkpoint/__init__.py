"""Saving, resuming, starting from weights, and export."""
