# DPO teaches SmolLM2-135M to answer like a pirate, from every pair among four ranked answers. Runs on a laptop CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:rankings
  eval: 0.125
train:
  learning_rate: 5e-4
