"""Runs the yardstick task on each engine. `launch` starts an engine's servers and its driver."""
