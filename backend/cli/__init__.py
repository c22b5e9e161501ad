"""The commands, as thin faces on the workspace."""
