# Chat fine-tuning with LoRA
task: sft
lora: {rank: 16}
train: {epochs: 2}
