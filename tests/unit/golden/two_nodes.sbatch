#!/bin/bash
#SBATCH --job-name=my_run.ID.3
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --chdir="/my runs/100%/ID"
#SBATCH --output="/my runs/100%%/ID/logs/allocation-0003.log"
#SBATCH --open-mode=append
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=2880
#SBATCH --cpus-per-task=6
#SBATCH --mem=81920M
#SBATCH --gpus-per-node=8
#SBATCH --constraint="a100|h100"
#SBATCH --export=ALL
#SBATCH --exclusive
#SBATCH --mail-user=team@example.org

set -e
module load cuda
exec python -P -m prefect_reprise.tasks.batch_job '/my runs/100%/ID' 3
