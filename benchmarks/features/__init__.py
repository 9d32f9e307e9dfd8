"""The cases of `wide.py`."""
