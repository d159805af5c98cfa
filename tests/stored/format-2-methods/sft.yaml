output_dir: sft
model: {name: ./model, lora: {r: 2}}
train: {batch_size: 2, steps: 4, learning_rate: 1.0e-3, eval_samples: 1}
method: sft
data: {train: chats.jsonl, eval: 0.25}
