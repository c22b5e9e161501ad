"""Scoring a saved model, row by row."""
