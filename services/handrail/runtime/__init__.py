"""What the three services share: committing, the outbox, the sweep, and the life of a process."""
