# Score texts or sentence pairs (regression)
task: regress
model: {name: distilbert/distilbert-base-uncased}
train: {epochs: 3, batch_size: 32, schedule: linear, weight_decay: 0.01}
