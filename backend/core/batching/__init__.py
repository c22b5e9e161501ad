"""From rows to micro-batches: the step plan, collators and padding-free packing."""
