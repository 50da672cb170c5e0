"""The metrics file, wandb, progress, plots and the report."""
