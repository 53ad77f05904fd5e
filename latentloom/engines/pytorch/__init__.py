"""The PyTorch engine: torch.compile by block, CUDA graphs, DDP and FSDP2."""

from latentloom.system.compiled_code import keep_compiled_code

keep_compiled_code()  # The compiler chooses its cache folder as soon as it is imported.
