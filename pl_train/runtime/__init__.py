"""The mechanisms that features and commands share."""
