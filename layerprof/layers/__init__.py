"""The code behind the catalogue: each layer is a function that returns a Workload."""
