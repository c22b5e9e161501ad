"""Reading a model's weights from its files: on use, and dequantized where they were published quantized."""
