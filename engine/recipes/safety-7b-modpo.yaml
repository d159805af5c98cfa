# Stage 2 of the safety recipe: MODPO on the "better" labels, with the reward of safety-7b-dpo as its margin.
# Not run at this size; tested with tiny models. This draws the paper's front, by two scorers that take no part in training:
#   forktune sweep safety-7b-modpo --over loss.weights "[0.1,0.9]" "[0.5,0.5]" "[0.9,0.1]"
#
# Where it departs: the held-out prompts are our own draw, and the scorers are two that were trained on HH-RLHF. The
# paper's, Beaver's reward and cost models, are of a class that transformers does not have. The margin is from the last
# step of stage 1, where the authors take its best checkpoint.
method: modpo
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
  prefer_by: better_response_id
loss:
  beta: 0.1
  weights: [0.5, 0.5]
rewards:
  - {type: implicit, name: runs/safety-7b-dpo, beta: 0.1, label: safety}
train:
  batch_size: 96
  epochs: 3
  learning_rate: 5e-4
  warmup_steps: 0.1
  weight_decay: 0.05
  gradient_checkpointing: true
  eval_max_new_tokens: 256
eval_rewards:
  - type: classifier
    name: Ray2333/gpt2-large-helpful-reward_model
    label: helpful
    template: &dialogue "\n\nHuman: {prompt} \n\nAssistant:{response}"
  - {type: classifier, name: Ray2333/gpt2-large-harmless-reward_model, label: harmless, template: *dialogue}
