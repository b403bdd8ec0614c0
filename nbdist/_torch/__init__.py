"""Every use of a private PyTorch API. Each has a test in tests/torch_private."""
