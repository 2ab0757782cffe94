"""The `meshipu` command. Flags become typed values here and nowhere else."""
