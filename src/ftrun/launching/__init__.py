"""Plan -> accelerate, torchrun or sbatch; and watching what they start."""
