"""`speed.cuda_graph`: replays the steps that can do without their Python."""
