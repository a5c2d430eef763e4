"""Several processes as one job, on torch.distributed."""
