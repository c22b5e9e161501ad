# Chat fine-tuning in little memory (QLoRA)
task: sft
model: {quantize: 4bit}
lora: {rank: 16}
train: {epochs: 2}
