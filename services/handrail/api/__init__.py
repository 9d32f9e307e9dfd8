"""Defines the public API's messages and views, and the functions that build them, without I/O."""
