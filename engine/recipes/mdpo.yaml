# mDPO teaches SmolVLM-256M to describe a shape, and to prefer the real image to a crop of it.
method: mdpo
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: # enough for the demo's shapes, and quick on a CPU; it blinds the model to photographs, so remove it for those
    do_image_splitting: false
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train: demo:shapes
  eval: 0.25
train:
  batch_size: 4
  learning_rate: 3e-4
