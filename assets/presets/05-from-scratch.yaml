# Pre-training from scratch
task: pretrain
model: {from_scratch: true}
train: {batch_size: 32, weight_decay: 0.1, betas: [0.9, 0.95]}
