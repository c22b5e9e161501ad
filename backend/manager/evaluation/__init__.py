"""Scoring a model beside another, and reading what that keeps."""
