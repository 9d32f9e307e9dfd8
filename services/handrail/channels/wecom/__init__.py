"""WeCom: a self-built app, a smart robot, and a group's webhook."""
