# Reward model
task: reward
lora: {rank: 16}
