"""The PyTorch engine: torch.compile by block, DDP and FSDP2."""
