"""What a traced IPU program is made of. Nothing here is public."""
