"""Optimizers, parameter groups, schedules and 8-bit."""
