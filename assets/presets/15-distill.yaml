# Sample: distil a larger model
task: distill
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../samples/questions.jsonl}
lora: {rank: 16}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct, kl: reverse, on_policy: true, max_new_tokens: 96}
train: {epochs: 2, batch_size: 8}
