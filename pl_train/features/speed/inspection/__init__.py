"""Finds out what a step's Python depends on and does, which a compiled or replayed step must not lose."""


class NeedsPython(BaseException):
    """The reason why a step cannot be compiled whole or replayed. It passes the user's `except Exception`."""
