"""Warm starts: a script's imports run once a node, in a fork server, and the ranks are forked after them."""
