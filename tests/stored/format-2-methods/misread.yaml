output_dir: misread
model: {name: ./model, lora: {r: 2}}
train: {batch_size: 2, steps: 2, learning_rate: 1.0e-3, eval_samples: 1}
method: dpo
data: {train: ranks.jsonl, prefer_by: rank, eval: 0.25}
