"""Checks that need no model in memory, and the resolving of every `auto`."""
