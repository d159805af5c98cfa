output_dir: sharded
model: {name: ./model, lora: {r: 2}}
train: {batch_size: 2, steps: 4, learning_rate: 1.0e-3, eval_samples: 1, shard: true}
method: dpo
data: {train: text-pairs.jsonl, eval: 0.25}
