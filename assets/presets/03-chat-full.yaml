# Chat fine-tuning of all weights
task: sft
train: {epochs: 2, batch_size: 32}
