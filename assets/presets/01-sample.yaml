# Sample: a two-minute first run
task: sft
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../samples/lighthouse.jsonl}
lora: {rank: 16}
train: {epochs: 2, batch_size: 8, learning_rate: 5e-4}
