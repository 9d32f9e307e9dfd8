"""Small helpers that know nothing about tasks. They do no I/O."""
