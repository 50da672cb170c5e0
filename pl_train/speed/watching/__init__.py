"""Finds out what a step's Python depends on and does, which a compiled or replayed step must not lose."""


class Unsafe(BaseException):
    """Why a step needs its Python. It is raised through the user's code, past any `except Exception`."""
