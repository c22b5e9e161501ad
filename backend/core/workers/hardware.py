"""What torch makes of this machine, and a tiny model to try it with."""

import platform
from pathlib import Path

import torch

from trainwright.backend.preflight.hardware.torch_build import TorchBuild
from trainwright.backend.workers import send


def write_tiny_model(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    symbols = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        "llama", vocab_size=len(symbols), num_key_value_heads=2, tie_word_embeddings=True, **shape
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def official_builds() -> dict[str, list[str]]:
    """From torch's own table, which newer versions divide by the host's architecture."""
    table = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {})
    host = "aarch64" if platform.machine() == "aarch64" else "x86_64"
    return {
        cuda: [f"sm_{level}" for level in sorted(levels.get(host, ()) if isinstance(levels, dict) else levels)]
        for cuda, levels in table.items()
    }


def main(tiny_model: str = "") -> None:
    if tiny_model:
        write_tiny_model(Path(tiny_model))
    usable = torch.cuda.is_available()
    build = TorchBuild(
        version=torch.__version__,
        cuda=torch.version.cuda,
        usable_gpus=torch.cuda.device_count() if usable else 0,
        architectures=torch.cuda.get_arch_list() if usable else [],
        nccl=torch.distributed.is_nccl_available(),
        releases=official_builds(),
    )
    send(build)
