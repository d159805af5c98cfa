method: dpo
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: {do_image_splitting: false} # one view of 512 pixels, in place of up to 17
data:
  train: pairs.jsonl
  eval: 0.25
loss:
  sft_weight: 1.0
eval_rewards: # they score what the model writes, and are never trained on
  - {type: match, column: truth}
train:
  batch_size: 4
  learning_rate: 5e-4
  eval_max_new_tokens: 8
