# Every weight of a 70B model, on four nodes. A checkpoint is about 850 GB, on a disk that all nodes share.
#   ftrun plan examples/70b_full_slurm.yaml --hardware 4x8xH100-80GB
#   ftrun submit examples/70b_full_slurm.yaml --nodes 4 --gpus-per-node 8 --time 4:00:00
method: full
model_dir: meta-llama/Llama-3.1-70B-Instruct
dataset_dir: data/train.jsonl
output_dir: outputs/70b-full
global_batch_size: 256
learning_rate: 1.0e-5
epochs: 2
