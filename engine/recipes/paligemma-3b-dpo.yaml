# The published DPO settings for PaliGemma-3B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
# It departs from them in one way: they add a USER/ASSISTANT template, which this checkpoint has never seen. Here the
# prompt has its own form: the image, <bos>, the question and a newline.
model:
  name: google/paligemma-3b-pt-224
  dtype: bfloat16
  lora: {}
data:
  train: {path: HuggingFaceH4/rlaif-v_formatted, split: train}
  eval: 0.01
train:
  batch_size: 64
  gradient_checkpointing: true
