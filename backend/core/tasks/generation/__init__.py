"""Having the model write: greedy answers to score, and samples to train on."""
