"""From examples to tokens and their loss mask, and the cache of those."""
