from support.llama_cpp import convertible, llama_cpp, ollama  # noqa: F401
