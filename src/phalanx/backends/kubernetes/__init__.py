"""An Indexed Job with one agent in each pod, and the run folder on a shared volume."""
