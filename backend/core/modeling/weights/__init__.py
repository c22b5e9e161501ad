"""Reading a model's weights from its files: on use, and dequantised where they were published quantised."""
