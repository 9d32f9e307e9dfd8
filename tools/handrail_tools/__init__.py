"""Ready-made tools, on the public API alone: `arithmetic`, `clock`, `files` and `web`."""
