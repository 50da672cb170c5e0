"""The reach into the private parts of Lightning and torch. tests/test_internals.py checks what it assumes."""
