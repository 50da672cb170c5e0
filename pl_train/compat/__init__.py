"""Every use of a private API of Lightning, torch, DeepSpeed or bitsandbytes. tests/compat checks what it assumes."""
