"""Scores of what a model answered, and whether two models differ. Nothing here imports torch."""
