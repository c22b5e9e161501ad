"""The programs that need torch and are not training."""
