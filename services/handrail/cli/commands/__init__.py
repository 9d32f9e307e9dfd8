"""Declares each command and its flags.

A command imports slow modules inside its function, so that `handrail --help` stays fast.
"""
