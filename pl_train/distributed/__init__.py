"""Launchers, ZeRO, exact evaluation and sharded prediction."""
