# SFT teaches SmolLM2-135M to give advice in one sentence or three. The modpo recipe starts from it.
method: sft
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:thorough
  eval: 0.25
train:
  learning_rate: 2e-3
  epochs: 2
