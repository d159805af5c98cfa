# SmolVLM2 learns which way a shape moves in a short video. It needs the `vision` extra.
# A row of your own is like {"prompt": "What happens?", "videos": ["kite.mp4"], "completion": "It falls."}.
method: sft
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  lora: {}
data:
  train: demo:motion
  eval: 0.25
  group_by: figure
  video: {fps: 1}
  shuffle: false # each batch then has one shape in all four directions. Leave this out for your own data.
eval_rewards:
  - {type: match, column: answer}
train:
  batch_size: 4
  learning_rate: 5e-4
  epochs: 3
  eval_max_new_tokens: 6
