"""Provides ready-made tools that use only the public API: `arithmetic`, `clock`, `files`, `web`."""
