output_dir: grpo
model: {name: ./model, lora: {r: 2}}
train: {batch_size: 2, steps: 4, learning_rate: 1.0e-3}
method: grpo
data: {train: prompts.jsonl, eval: 0.25, max_length: 60}
rollout: {samples_per_prompt: 2}
rewards: [{type: python, function: 'reward.py:score'}]
