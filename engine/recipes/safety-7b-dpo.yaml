# Stage 1 of the safety recipe of MODPO (Zhou et al., 2024), with the authors' settings: DPO on the "safer" labels.
# Not run at this size; tested with a tiny model. safety-7b-modpo goes on from it, and says where the two depart.
model:
  name: PKU-Alignment/alpaca-7b-reproduced
  lora: {r: 64, alpha: 1, target_modules: [q_proj, k_proj, v_proj, o_proj]}
  chat_template: >-
    {{ bos_token }}BEGINNING OF CONVERSATION: {% for message in messages %}{{ 'USER: ' + message.content + ' '
    if message.role == 'user' else 'ASSISTANT: ' + message.content + eos_token }}{% endfor %}{{ 'ASSISTANT:'
    if add_generation_prompt }}
data:
  train: {path: PKU-Alignment/PKU-SafeRLHF-10K, split: train}
  eval: 0.05
  max_length: 512
  prefer_by: safer_response_id
loss:
  beta: 0.1
train:
  batch_size: 96
  epochs: 3
  learning_rate: 5e-4
  warmup_steps: 0.1
  weight_decay: 0.05
  gradient_checkpointing: true
