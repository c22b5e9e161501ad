"""One file for each foreign config format."""
