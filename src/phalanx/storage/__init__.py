"""What travels with a job: its code, and the agent."""
