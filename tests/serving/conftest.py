from support.llama_cpp import llama_cpp, ollama  # noqa: F401
