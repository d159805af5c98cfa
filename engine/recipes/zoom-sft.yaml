# The start for the zoom recipe. SmolVLM-256M learns to answer in one word, from episodes whose side is drawn at random.
method: sft
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: {do_image_splitting: false}
data:
  train: demo:zoom
train:
  batch_size: 4
  learning_rate: 5e-4
