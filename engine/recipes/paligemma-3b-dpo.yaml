# The published DPO settings for PaliGemma-3B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
model:
  name: google/paligemma-3b-pt-224
  dtype: bfloat16
  lora: {}
  chat_template: >-
    {% for message in messages %}{{ 'USER: ' if message.role == 'user' else 'ASSISTANT: ' }}{% for part in message.content
    %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{{ ' ' if message.role == 'user' else eos_token
    }}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}
data:
  train: {path: HuggingFaceH4/rlaif-v_formatted, split: train}
  eval: 0.01
train:
  batch_size: 64
  gradient_checkpointing: true
