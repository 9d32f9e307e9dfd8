"""Decides which calls need approval, and whose."""
