"""The checks of `handrail check`. `runner` runs them all."""
