# Classifier with several labels a row
task: classify
model: {name: distilbert/distilbert-base-uncased}
data: {multi_label: true}
train: {epochs: 4, batch_size: 16, learning_rate: 1e-4, schedule: linear, weight_decay: 0.01}
