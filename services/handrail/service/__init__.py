"""The parts of a server process that intake, worker and intervention share."""
