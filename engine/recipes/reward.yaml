# A reward model learns to score pirate answers above plain ones. Use it as {type: classifier, name: runs/reward}.
method: reward
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:pirate
  eval: 0.125
train:
  learning_rate: 5e-4
  steps: 6
