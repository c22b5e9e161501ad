"""The rewards of `grpo` that need no model. They run in a process of their own, so that a hang can be ended."""
