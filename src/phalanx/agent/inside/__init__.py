"""Code that runs inside the job's own Python processes, entered through `sitecustomize`."""
