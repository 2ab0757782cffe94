"""Between an input, whose batches have any size, and a model, whose batches have one."""
