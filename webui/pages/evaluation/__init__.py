"""Evaluating a model: the form, the page of one evaluation, and the list of those that are kept."""
