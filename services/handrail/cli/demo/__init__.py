"""The examples of `handrail demo`. `runner` runs them."""
