# DPO teaches SmolVLM-256M to name an image's colour and shape in three words. Runs on a laptop CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: {do_image_splitting: false}
data:
  train: demo:shapes
  eval: 0.25
loss:
  sft_weight: 1.0
train:
  batch_size: 4
  learning_rate: 5e-4
