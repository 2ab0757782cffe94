"""What the IPU estimators share. Nothing here is public."""
