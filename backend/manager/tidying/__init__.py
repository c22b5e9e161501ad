"""Removing and renaming runs, and finding and freeing what nothing needs."""
