"""Verifying a checkpoint, or any tool's model folder."""
