# The published DPO settings for Idefics2-8B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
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
