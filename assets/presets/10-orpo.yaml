# Prefer the better reply, with no reference (ORPO)
task: orpo
lora: {rank: 16}
