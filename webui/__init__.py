"""The browser console and its HTTP API."""
