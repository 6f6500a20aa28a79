"""Runs as a client sees them: submit, find, follow, cancel, explain."""
