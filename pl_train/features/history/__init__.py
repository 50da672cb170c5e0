"""What lets a run be opened at any step: its attempts, source and parent, and the replay itself. It has no key."""
