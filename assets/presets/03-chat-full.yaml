# Full fine-tuning on chats
task: sft
train: {epochs: 2, batch_size: 32}
