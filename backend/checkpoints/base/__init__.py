"""What a run takes over from its base model: its side files, its tensors and its identity."""
