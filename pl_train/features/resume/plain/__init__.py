"""Plain state: the numbers, flags, text, arrays and containers in the user's objects that no `state_dict` holds."""
