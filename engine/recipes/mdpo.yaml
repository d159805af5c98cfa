# mDPO teaches SmolVLM-256M to describe a shape, and to prefer the real image to a crop of it.
method: mdpo
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: {do_image_splitting: false}
data:
  train: demo:shapes
  eval: 0.25
train:
  batch_size: 4
  learning_rate: 3e-4
