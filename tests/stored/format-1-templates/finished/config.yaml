method: dpo
output_dir: finished
seed: 0
model:
  name: ./model
  reference: null
  dtype: auto
  quantize: null
  lora:
    r: 2
    alpha: 32
    dropout: 0.0
    target_modules: all-linear
  train_language_model: true
  train_encoder: false
  train_projector: false
  chat_template: null
  processor: {}
  revision: null
  trust_remote_code: false
data:
  train: pairs.jsonl
  eval: 0.25
  columns: {}
  prefer_by: null
  media_root: null
  max_length: null
  on_bad_row: error
  shuffle: true
loss:
  name: dpo
  sft_weight: 0.0
train:
  batch_size: 4
  micro_batch_tokens: auto
  epochs: 1
  steps: 2
  optimizer: adamw
  learning_rate: 0.01
  schedule: cosine
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_checkpointing: false
  layout: auto
  shard: false
  save_every: auto
  keep_checkpoints: 1
  eval_every: null
  eval_samples: 1
  encoder_cache_gb: 10.0
  log_with: []
