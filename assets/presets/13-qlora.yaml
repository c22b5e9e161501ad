# Chat fine-tuning with 4-bit QLoRA
task: sft
model: {quantize: 4bit}
lora: {rank: 16}
train: {epochs: 2}
