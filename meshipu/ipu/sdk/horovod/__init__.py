"""What stands for Horovod where it is not installed: a job of one process."""
