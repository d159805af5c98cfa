method: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train: demo:sums # rows like {"prompt": "What is 3 + 4?", "answer": "7"}
  eval: 0.1
rewards:
  - {type: python, function: reward.py:right_and_brief}
eval_rewards: # a second opinion, in case the model games the reward
  - {type: match, column: answer}
rollout:
  samples_per_prompt: 8
  max_new_tokens: 12
train:
  batch_size: 4
  learning_rate: 5e-4
  steps: 8
