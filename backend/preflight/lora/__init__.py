"""The adapter that a run trains: a new one, or one that `model.name` names."""
