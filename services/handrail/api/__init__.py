"""The messages and views of the public API, and the functions that build them. There is no I/O."""
