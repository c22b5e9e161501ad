"""Merging an adapter into its base model, a tensor at a time."""
