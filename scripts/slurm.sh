#!/usr/bin/env bash
# Trains on several nodes, and goes back into the queue when its time runs out or it is preempted:
#   sbatch --nodes=2 scripts/slurm.sh yamls/8b-zero3.yaml [key=value ...]
# Submit it from the checkout, with the environment active. save_folder must be on storage that all nodes share.
#SBATCH --job-name=llmfoundry
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# This many seconds before the limit, all ranks finish their step and save. Allow for a step and a checkpoint.
#SBATCH --signal=USR1@600

# Slurm sends SIGTERM to this shell too, which has to outlive the save.
trap true TERM

srun composer train.py "$@" autoresume=true
status=$?

# The run has saved for the time limit. After preemption or a lost node, Slurm requeues it by itself.
if [[ $status -eq $((128 + $(kill -l USR1))) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
