# Stage 1 of the safety recipe of MODPO (Zhou et al., 2024): DPO on the "safer" labels.
# Not run at this size; tested with a tiny model.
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
  prefer_by: safer_response_id
loss:
  beta: 0.1
train:
  epochs: 3
  learning_rate: 1e-4
  gradient_checkpointing: true
