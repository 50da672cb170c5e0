"""`pl-train sweep`: one run for each point of a grid or trial of a search, shared among any number of workers."""
