#!/bin/bash
#SBATCH --job-name=ftrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --output=ftrun-%j.log
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@121
#SBATCH --requeue

set -e
cd @FOLDER@

# One torchrun a node, under srun; a failure on one node ends them all. Before the time limit, or
# on pre-emption, the run saves, calls `scontrol requeue`, and goes on at the job's next start.
exec @PYTHON@ -m ftrun.launching.slurm_job --max-requeues 50 \
    @FOLDER@/job/settings.yaml
