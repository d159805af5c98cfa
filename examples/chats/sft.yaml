method: sft
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {} # add `quantize: 4bit` for QLoRA, or remove this line to train all the weights
data:
  train: chats.jsonl
  eval: 0.25
train:
  batch_size: 4
  learning_rate: 5e-4 # above the default, for a small model and a few rows
  epochs: 2
