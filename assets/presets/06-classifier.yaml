# Text classifier
task: classify
model: {name: distilbert/distilbert-base-uncased}
train: {epochs: 3, batch_size: 32, learning_rate: 1e-4, schedule: linear, weight_decay: 0.01}
