"""Manifests, verification, retention and archives."""
