# The start for the zoom recipe. SmolVLM-256M learns to answer in one word, from episodes whose side is drawn at random.
method: sft
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: # enough for the demo's rings, and quick on a CPU; it blinds the model to photographs, so remove it for those
    do_image_splitting: false
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train: demo:zoom
train:
  batch_size: 4
  learning_rate: 5e-4
