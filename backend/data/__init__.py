"""From a file to rows, to a recognised shape, to tokens and targets, to a cache."""
