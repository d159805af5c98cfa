# DPO for PaliGemma-3B on RLAIF-V. Not run at this size; tested with a tiny model of the family.
# It departs from TRL's example, which takes three epochs with a linear schedule, also adapts the tower and the
# projector, and holds out the data set's `test` split. That also adds a USER/ASSISTANT template, which this
# checkpoint has never seen. Here the prompt has its own form: the image, <bos>, the question and a newline.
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
