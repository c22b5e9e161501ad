"""One rank's work: loading the model, and the training loop."""
