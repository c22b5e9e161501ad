"""The run folder's format and the SQLite index."""
