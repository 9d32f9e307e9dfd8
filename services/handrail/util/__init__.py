"""Holds small helpers that know nothing about tasks and do no I/O."""
