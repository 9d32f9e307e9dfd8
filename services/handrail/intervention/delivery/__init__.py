"""Delivers cards to chat channels, and results to webhooks."""
