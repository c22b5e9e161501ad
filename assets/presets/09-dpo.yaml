# Prefer the better reply (DPO)
task: dpo
lora: {rank: 16}
