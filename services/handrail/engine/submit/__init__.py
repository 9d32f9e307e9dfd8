"""Turns a submitted message into a stored task."""
