graph = dict(
    # Compile: one nn.Graph on OneFlow, torch.compile by block on PyTorch.
    enabled=True,
    # torch.compile's back end.
    backend="inductor",
    # 0 to 3 write the compiler's diagnostics to logs/rank0.txt in the run's folder.
    debug=-1,
    # No effect: the OneFlow engine uses global tensors whenever there are several ranks.
    global_mode=dict(enabled=False),
    # Refused when on.
    auto_parallel=dict(enabled=False),
)
