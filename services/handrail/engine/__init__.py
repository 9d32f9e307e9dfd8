"""Changes tasks in Redis: submits them, commits their events and publishes their results."""
