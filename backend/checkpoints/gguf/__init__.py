"""GGUF files: llama.cpp's programs, the proof that a file is the trained model, and what Ollama needs beside it."""
