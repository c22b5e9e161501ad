"""The Modelfile of a GGUF export. Ollama does not run Jinja, so its Go template is derived from the trained one."""

from trainwright.backend.checkpoints.ollama.layout import OllamaChat
from trainwright.backend.checkpoints.ollama.writing import Modelfile, modelfile

__all__ = ["Modelfile", "OllamaChat", "modelfile"]
