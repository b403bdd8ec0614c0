"""Every use of a private PyTorch API. Each has a test in tests/torch_private."""

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""Where a module keeps the hooks that run with its forward and backward passes."""
