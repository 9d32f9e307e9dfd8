"""Declares each command and its flags. A command imports what is slow only when it runs."""
