"""An ahead-of-time autograd compiler for PyTorch."""
