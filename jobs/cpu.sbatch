#!/bin/bash
# Four ranks on the CPUs of a laptop, a workstation or one node.
#
#     sbatch [sbatch's options] jobs/cpu.sbatch [JOB.toml [rankweave run's options]]
#
# RANKWEAVE names the command, PROFILE the profile, and SLURM_MPI_TYPE how srun starts your MPI:
# pmix for Open MPI, pmi2 for MPICH. Paths start at the folder that you submit from.

#SBATCH --job-name=rankweave
#SBATCH --time=00:10:00
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1

set -eu
if [ $# -eq 0 ]; then set -- jobs/summa_2x2.toml; fi

# Some versions of srun do not inherit --cpus-per-task.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
    "${RANKWEAVE:-target/release/rankweave}" run --profile "${PROFILE:-configs/laptop.toml}" "$@"
