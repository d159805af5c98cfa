# Stage 2 of the safety recipe: MODPO on the "better" labels, with the reward of safety-7b-dpo as its margin.
# Not run at this size; tested with a tiny model. The published front:
#   python -m engine.sweep safety-7b-modpo --over loss.weights "[0.1,0.9]" "[0.5,0.5]" "[0.9,0.1]"
method: modpo
model:
  name: PKU-Alignment/alpaca-7b-reproduced
  lora: {r: 16, alpha: 32}
  chat_template: >-
    {{ bos_token }}BEGINNING OF CONVERSATION: {% for message in messages %}{{ 'USER: ' + message.content + ' '
    if message.role == 'user' else 'ASSISTANT: ' + message.content + eos_token }}{% endfor %}{{ 'ASSISTANT:'
    if add_generation_prompt }}
data:
  train: {path: PKU-Alignment/PKU-SafeRLHF-10K, split: train}
  eval: 0.05
  prefer_by: better_response_id
loss:
  beta: 0.1
  weights: [0.5, 0.5]
rewards:
  - {type: implicit, name: runs/safety-7b-dpo, beta: 0.1, label: safety}
train:
  epochs: 3
  learning_rate: 1e-4
  gradient_checkpointing: true
