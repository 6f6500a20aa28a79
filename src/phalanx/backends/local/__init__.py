"""Nodes emulated on this machine: one agent each, looked after by a keeper process."""
