#!/bin/bash
# One training run on several nodes. From a checkout, with its environment active:
#
#   sbatch --account A --partition P scripts/train.sbatch sft \
#       --config configs/sft/llama-3-8b.yaml --dataset_name runs/data --output_dir runs/llama
#
# ACCELERATE_CONFIG chooses the sharding. The same command resumes an interrupted run.
#SBATCH --job-name=secot-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# When this file appears, the trainer saves and ends. Every node must see its folder. If it cannot
# do so within nine minutes, it is requeued all the same, and goes on from its last save.
export SECOT_STOP_FILE=$PWD/.secot-stop-$SLURM_JOB_ID
trap 'touch "$SECOT_STOP_FILE"; deadline=$((SECONDS + 540))' USR1

srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "${ACCELERATE_CONFIG:-configs/accelerate/fsdp2-multi-node.yaml}" \
    --num_machines "$SLURM_NNODES" \
    --num_processes $((SLURM_NNODES * ${SLURM_GPUS_ON_NODE:-1})) \
    --main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    -m secot "$@" &
step=$!
while kill -0 $step 2>/dev/null && ((SECONDS < ${deadline:-SECONDS + 1})); do sleep 0.2; done
if kill -0 $step 2>/dev/null; then status=75; else wait $step; status=$?; fi
if rm "$SECOT_STOP_FILE" 2>/dev/null && [[ $status != 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID" && sleep 60
fi
exit $status
