method: distill
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: demo:sums
  eval: 0.3
eval_rewards: # a student can agree with a teacher that is wrong
  - {type: match, column: answer}
rollout: {max_new_tokens: 16}
train:
  learning_rate: 5e-4
  epochs: 2
