"""The GPU report's programs that need torch: random Llamas, and the stock loop that our speed is set beside."""
