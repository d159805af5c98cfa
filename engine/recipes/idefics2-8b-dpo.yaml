# DPO for Idefics2-8B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
# It departs from TRL's example, which takes three epochs with a linear schedule, also adapts the tower and the
# projector, and holds out the data set's `test` split.
model:
  name: HuggingFaceM4/idefics2-8b
  dtype: bfloat16
  lora: {}
  processor: {do_image_splitting: false}
data:
  train: {path: HuggingFaceH4/rlaif-v_formatted, split: train}
  eval: 0.01
train:
  batch_size: 64
  gradient_checkpointing: true
