"""An Ollama server of a test's own, and a GGUF file that says one thing whatever it is asked."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np

from support.commands import until

BOS, STOP = "<s>", "<|stop|>"


@dataclass
class Ollama:
    program: Path
    environment: dict
    client: httpx.Client

    def create(self, name, modelfile):
        done = subprocess.run(
            [self.program, "create", name, "-f", modelfile], env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    def post(self, route, **body):
        return self.client.post(f"/api/{route}", json={"stream": False, **body}).json()

    def prompt(self, model, messages, **body):
        """The text that the model would be given, or None if Ollama refuses."""
        answer = self.post("chat", model=model, messages=messages, _debug_render_only=True, **body)
        return None if "error" in answer else answer["_debug_info"]["rendered_template"]


@contextmanager
def running(program, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    environment |= {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with (
        (folder / "ollama.log").open("w") as log,
        subprocess.Popen([program, "serve"], env=environment, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://{address}", timeout=300, trust_env=False) as client,
    ):

        def answers():
            assert server.poll() is None, (folder / "ollama.log").read_text()
            try:
                return client.get("/api/version").is_success
            except httpx.TransportError:
                return False

        try:
            until(answers)
            yield Ollama(program, environment, client)
        finally:
            server.terminate()


def write_parrot(llama_cpp, path, reply="Aye.", architecture="llama"):
    """It says `reply` and `STOP` by turns, and never its EOS. Each byte is a token, and the engine adds `BOS`."""
    with patch.object(sys, "path", [str(llama_cpp.folder / "gguf-py"), *sys.path]):
        import gguf

    kinds = {"<unk>": "UNKNOWN", BOS: "CONTROL", "</s>": "CONTROL", "▁": "NORMAL"}
    kinds |= {f"<0x{byte:02X}>": "BYTE" for byte in range(256)} | {reply: "USER_DEFINED", STOP: "CONTROL"}
    writer, width = gguf.GGUFWriter(path, architecture), 32
    writer.add_context_length(32768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_token_types([gguf.TokenType[kind] for kind in kinds.values()])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)
    embeddings, head = np.zeros((2, len(kinds), width), np.float32)
    embeddings[:, 0], embeddings[-2, :2] = 1, (0, 1)
    head[-2, 0] = head[-1, 1] = 10
    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {"token_embd": embeddings, "output": head}
    tensors |= {f"blk.0.{name}": np.zeros((width, width), np.float32) for name in layers}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(width, np.float32))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
