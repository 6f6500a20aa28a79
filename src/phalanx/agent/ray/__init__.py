"""What runs on an existing Ray cluster. Only the steward imports Ray, which the cluster has."""
