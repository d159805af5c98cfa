output_dir: ppo
model: {name: ./model, lora: {r: 2}}
train: {batch_size: 2, steps: 4, learning_rate: 1.0e-3}
method: ppo
data: {train: prompts.jsonl}
kl: {coef: 0}
rollout: {max_new_tokens: 6}
rewards: [{type: python, function: 'reward.py:score'}]
