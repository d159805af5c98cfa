# The published DPO settings for LLaVA-1.5-7B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
# It departs from them in one way: they replace the chat template, and this keeps the checkpoint's own.
model:
  name: llava-hf/llava-1.5-7b-hf
  dtype: bfloat16
  lora: {}
data:
  train: {path: HuggingFaceH4/rlaif-v_formatted, split: train}
  eval: 0.01
train:
  batch_size: 64
  gradient_checkpointing: true
