"""A job on an existing Ray cluster, with one agent in each bundle of a placement group."""
