"""Defines the data that the core works on: events, flows, the state of a task, and commands."""
