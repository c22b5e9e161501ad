"""Checking what a model learns from where that is not the rows alone: rewards, a reward model or a teacher."""
