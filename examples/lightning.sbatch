#!/bin/bash
# Runs under plain sbatch, and under Phalanx:
#   phalanx run --on slurm lightning.sbatch
#   phalanx run --cpu --procs-per-node 2 --environment "" lightning.sbatch    (a rehearsal on this machine)
#SBATCH --job-name=fashion
#SBATCH --time=02:00:00
#SBATCH --output=slurm-%j.out
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus=16
#SBATCH --cpus-per-gpu=16
#SBATCH --mem-per-gpu=128G

module load MAMBA
export NCCL_SOCKET_IFNAME=bond0

srun micromamba run -n lightning-env python lightning_fashion.py "$@"
