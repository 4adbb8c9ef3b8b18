dataset_dir:
- rows.jsonl
global_batch_size: 3
learning_rate: 0.03
max_steps: 6
method: full
micro_batch_tokens: 48
model_dir: model
nodes: 2
num_processes: 2
output_dir: output
precision: fp32
