"""The yardstick task on each engine. `launch` starts their servers and runs the rest."""
