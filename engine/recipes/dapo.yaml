# DAPO teaches SmolLM2-135M to answer with the sum of two digits, and then to stop.
method: dapo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:sums
  eval: 0.16
rewards:
  - {type: match, column: answer}
rollout: {max_new_tokens: 16, stop: ["\n"], refill: 0}
ppo: {minibatch_size: 16}
train:
  batch_size: 4
  learning_rate: 3e-4
  steps: 12
