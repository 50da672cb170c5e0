"""`explain`: what happened in one step of a run."""
