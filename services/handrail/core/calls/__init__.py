"""Takes a call from its plan to its outcome, and undoes it if need be. Start at `machine`."""
