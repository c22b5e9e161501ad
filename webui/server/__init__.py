"""Serving the console: the gate, the proxy's sub-path, uploads and downloads."""
