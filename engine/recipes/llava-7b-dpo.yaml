# The published DPO settings for LLaVA-1.5-7B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
model:
  name: llava-hf/llava-1.5-7b-hf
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
