# An 8B model on every GPU of one node.
#   ftrun plan examples/8b_lora_one_node.yaml --hardware 8xA100-80GB
#   ftrun train examples/8b_lora_one_node.yaml
method: lora
model_dir: meta-llama/Llama-3.1-8B-Instruct
dataset_dir: data/train.jsonl
output_dir: outputs/8b-lora
global_batch_size: 128
eval_fraction: 0.02
export_best: true
