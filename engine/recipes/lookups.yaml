# DAPO teaches SmolLM2-135M an episode of three turns: look up a person's boss, look up that one's room, and answer.
method: dapo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:lookups
  eval: 0.1
environment: demo:Lookups
rollout: {max_new_tokens: 12, max_turns: 4, mask_truncated: false, refill: 1}
train:
  batch_size: 4
  learning_rate: 3e-4
  steps: 8
