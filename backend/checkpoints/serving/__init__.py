"""The lines to copy that put a model behind an OpenAI-compatible endpoint, in the servers of other projects."""
