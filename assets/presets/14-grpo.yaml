# Sample: learn from rewards (GRPO)
task: grpo
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../samples/parcels.jsonl}
lora: {rank: 16}
grpo: {rewards: [exact_match, length], reward_weights: [1, 0.5], target_length: 3, max_new_tokens: 24}
train: {steps: 40, batch_size: 8, learning_rate: 1.5e-4, schedule: constant}
