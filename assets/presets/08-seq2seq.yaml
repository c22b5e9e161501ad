# Summarise or translate
task: seq2seq
model: {name: google/flan-t5-small}
train: {epochs: 3, schedule: linear}
