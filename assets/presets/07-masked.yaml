# Adapt an encoder to a domain (MLM)
task: mlm
model: {name: google-bert/bert-base-cased}
train: {epochs: 3, schedule: linear, weight_decay: 0.01}
