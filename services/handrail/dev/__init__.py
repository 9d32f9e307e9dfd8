"""A private stack on this machine, for the demo, `handrail dev` and the tests."""
