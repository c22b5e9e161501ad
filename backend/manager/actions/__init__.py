"""The methods of `Workspace`, one subject a file."""
