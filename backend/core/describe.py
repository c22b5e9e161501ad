"""Describes a model without loading its weights, and exports its tokenizer, for the layers that have no torch.

Arguments: the folder to write, the task, and the model's section of the config as JSON.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from trainwright.backend.config.schema import ModelConfig, TaskName
from trainwright.backend.core.tasks import TASKS
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.files import write_record
from trainwright.backend.store.model_description import DESCRIPTION_FILE, TOKENIZER_FOLDER, Linear, ModelDescription


def describe(folder: Path, task: TaskName, source: ModelConfig) -> None:
    trust = source.trust_remote_code
    config = AutoConfig.from_pretrained(source.name, revision=source.revision, trust_remote_code=trust)
    if config.is_encoder_decoder or getattr(config, "is_decoder", None) is False:
        raise TrainwrightError(f"it is a {config.model_type} model, but {task} needs one that predicts the next token")
    with torch.device("meta"):
        model = TASKS[task].auto_class.from_config(config, trust_remote_code=trust)
    tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.revision, trust_remote_code=trust)
    tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    if not (folder / TOKENIZER_FOLDER / "tokenizer.json").exists() or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise TrainwrightError("it has no tokenizer that can be saved as tokenizer.json")
    head, text = model.get_output_embeddings(), config.get_text_config()
    linears = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            linears.append(Linear(name=name, inputs=inputs, outputs=outputs, is_head=module is head))
    template = tokenizer.chat_template
    description = ModelDescription(
        architecture=type(model).__name__,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        embedding_rows=len(model.get_input_embeddings().weight),
        max_positions=getattr(text, "max_position_embeddings", None),
        linears=linears,
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )
    write_record(folder / DESCRIPTION_FILE, description)


if __name__ == "__main__":
    try:
        describe(Path(sys.argv[1]), sys.argv[2], ModelConfig.model_validate_json(sys.argv[3]))  # type: ignore[arg-type]
    except Exception as error:
        # The last line of standard error is the cause that the user is shown.
        cause = "it needs model.trust_remote_code" if "trust_remote_code" in str(error) else str(error).strip()
        raise SystemExit(cause.partition("\n")[0] or type(error).__name__) from None
