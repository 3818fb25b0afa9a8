"""Workflows: steps that share one run, and so one deadline and one ceiling."""
