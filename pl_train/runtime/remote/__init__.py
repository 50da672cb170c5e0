"""Runs and files in object storage. Commands work on a local copy, whose path stands for the URL."""
