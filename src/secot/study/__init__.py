"""Many runs from one file: their order, and their execution here or on Slurm."""
