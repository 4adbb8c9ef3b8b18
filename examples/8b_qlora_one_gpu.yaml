# An 8B model on one 24 GB card.
#   ftrun plan examples/8b_qlora_one_gpu.yaml --hardware 1xRTX4090-24GB
#   ftrun train examples/8b_qlora_one_gpu.yaml
method: qlora
model_dir: meta-llama/Llama-3.1-8B-Instruct
dataset_dir: data/train.jsonl
output_dir: outputs/8b-qlora
eval_fraction: 0.02
