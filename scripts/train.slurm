#!/usr/bin/env bash
# sbatch --nodes 16 scripts/train.slurm --config configs/paper/block_dlm_qwen3_8b.yaml
#
# The arguments go to `fit`. Ten minutes before the time limit the run saves, and the job puts itself back in the
# queue. After a failure or `scancel` it does not.
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# The ranks end together, and killing the last of them would change the status. Two minutes on, any that is left is
# waiting for one that has failed.
srun --kill-on-bad-exit=0 --wait=120 "${PYTHON:-.venv/bin/python}" main.py fit "$@" --config configs/trainer/fsdp.yaml \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
status=$?

# 128 + SIGUSR1, whether the run saved and left or the signal found it still starting.
if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
