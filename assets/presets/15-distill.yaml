# Sample: distil a larger model
task: distill
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../samples/questions.jsonl}
lora: {rank: 16}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct, kl: reverse, on_policy: true, max_new_tokens: 96}
train: {steps: 24, batch_size: 8, learning_rate: 5e-4}
eval: {every_steps: 12}
