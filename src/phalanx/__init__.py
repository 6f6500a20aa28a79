"""Run one PyTorch training job on many nodes, and keep it running."""

# This file travels to the nodes, so it imports nothing.
__version__ = "0.1.0"
