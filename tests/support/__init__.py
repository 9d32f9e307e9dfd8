"""Holds the fakes and helpers that tests share. Start with `tests/conftest.py`."""
