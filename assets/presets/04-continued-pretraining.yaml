# Continued pre-training on text
task: pretrain
train: {learning_rate: 5e-5, weight_decay: 0.1}
