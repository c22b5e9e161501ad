# Tag words, such as named entities (NER)
task: tag
model: {name: google-bert/bert-base-cased}
train: {epochs: 3, batch_size: 16, schedule: linear, weight_decay: 0.01}
