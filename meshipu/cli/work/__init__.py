"""What the commands share: from flags, a recipe and a record to a job that can run."""
