"""Watching a run from outside, and restarting it."""
