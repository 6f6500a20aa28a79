"""The run folder's format: the one thing that clients and nodes share. Standard library only."""

FORMAT = 1
