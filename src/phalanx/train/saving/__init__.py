"""Checkpoints: taking them, keeping them, and finding the newest good one."""
