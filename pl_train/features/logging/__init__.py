"""What a run prints and records: the summaries, progress, metrics.jsonl and summary.json. It has no key of its own."""
