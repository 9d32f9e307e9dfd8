"""Connects to Redis and runs scripts on it."""
