# DPO teaches SmolLM2-135M to answer like a pirate. Runs on a laptop CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:pirate
  eval: 0.125
loss:
  beta: 0.1
  sft_weight: 1.0 # DPO alone only ranks the answers; this also makes the model write the chosen one
train:
  learning_rate: 5e-4
  epochs: 2
