graph = dict(
    # Compile: one nn.Graph on OneFlow, torch.compile on PyTorch.
    enabled=True,
    # PyTorch: "inductor" for torch.compile, or "onnxruntime" for ORTModule around the UNet.
    backend="inductor",
    # PyTorch, on one GPU, compiled or not: record each step once, and replay it with one launch.
    cuda_graphs=True,
    # PyTorch: the faster layouts and layers of docs/speed.md. They change only rounding.
    tuned=True,
    # 0 to 3 write the compiler's diagnostics to logs/rank0.txt in the run's folder.
    debug=-1,
    # No effect: the OneFlow engine uses global tensors whenever there are several ranks.
    global_mode=dict(enabled=False),
    # Refused when on.
    auto_parallel=dict(enabled=False),
)
