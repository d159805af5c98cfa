# DPO for LLaVA-1.5-7B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
# It departs from TRL's example, which takes three epochs with a linear schedule, also adapts the tower and the
# projector, and holds out the data set's `test` split. That also replaces the chat template, which this keeps.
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
