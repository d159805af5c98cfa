method: dpo
model:
  name: runs/sft # the start, and so the reference
  lora: {}
data:
  train: pairs.jsonl
  eval: 0.25
loss:
  beta: 0.1
  sft_weight: 1.0 # DPO alone only ranks the answers; this also teaches the model to write the chosen ones
train:
  batch_size: 4
  learning_rate: 5e-4
  epochs: 2
