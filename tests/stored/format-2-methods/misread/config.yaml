method: dpo
output_dir: misread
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
    experts: false
    encoder: false
    tokens: []
  train_language_model: true
  train_encoder: false
  train_projector: false
  chat_template: null
  chat_template_kwargs: {}
  processor: {}
  revision: null
  trust_remote_code: false
data:
  train: ranks.jsonl
  eval: 0.25
  columns: {}
  prefer_by: rank
  train_on: last
  pairs: extremes
  media_root: null
  max_length: null
  on_bad_row: error
  shuffle: true
loss:
  name: dpo
  sft_weight: 0.0
eval_rewards: []
train:
  batch_size: 2
  micro_batch_tokens: auto
  epochs: 1
  steps: 2
  optimizer: adamw
  adam_betas:
  - 0.9
  - 0.999
  learning_rate: 0.001
  schedule: cosine
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_checkpointing: false
  compile: false
  layout: auto
  shard: false
  save_every: auto
  keep_checkpoints: 2
  eval_every: null
  keep_best: null
  patience: null
  eval_samples: 1
  eval_max_new_tokens: null
  eval_temperature: null
  encoder_cache_gb: 10.0
  log_with: []
