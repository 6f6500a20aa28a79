"""The Python API. Tasks and executors become the same job spec, and the same runs, as the command line makes."""
