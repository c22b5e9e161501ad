# Chats with images, with LoRA
task: sft
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
lora: {rank: 16}
train: {epochs: 2}
