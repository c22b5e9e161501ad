# Preference tuning (DPO)
task: dpo
lora: {rank: 16}
