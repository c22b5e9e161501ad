# Learn from thumbs up and down (KTO)
task: kto
lora: {rank: 16}
