"""Compiling, fused optimizers and throughput."""
