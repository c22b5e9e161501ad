"""Manifests, verification, repair, retention and archives."""
