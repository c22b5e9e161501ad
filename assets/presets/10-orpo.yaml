# Preference tuning with no reference model (ORPO)
task: orpo
lora: {rank: 16}
