# Classify sentence pairs
task: classify
model: {name: google-bert/bert-base-uncased}
train: {epochs: 3, batch_size: 32, learning_rate: 3e-5, schedule: linear, weight_decay: 0.01}
