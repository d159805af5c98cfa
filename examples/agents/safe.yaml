method: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  eval: 0.01 # without data.train there are a thousand numbered rows, and reset makes up each task
environment: safe.py:Safe
rollout: {max_new_tokens: 8, max_turns: 2}
train:
  batch_size: 4
  learning_rate: 5e-4
  steps: 6
