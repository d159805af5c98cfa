# GRPO teaches SmolLM2-135M to end its answer with the sum of two digits.
method: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:sums
  eval: 0.1
rewards:
  - {type: match, column: answer}
rollout: {max_new_tokens: 12}
kl: {coef: 0.02}
ppo: {minibatch_size: 16}
train:
  batch_size: 4
  learning_rate: 5e-4
  steps: 10
