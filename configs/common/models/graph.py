graph = dict(
    # Compile the model: with torch.compile on PyTorch, or into one nn.Graph on OneFlow.
    enabled=True,
    # On PyTorch: "inductor" uses torch.compile, and "onnxruntime" runs the UNet in ORTModule.
    backend="inductor",
    # On PyTorch with a single GPU: record the training step as a CUDA graph, and replay it with
    # one launch. This works whether or not the model is compiled.
    cuda_graphs=True,
    # On PyTorch: use the faster layouts and layers of docs/speed.md. They change only rounding.
    tuned=True,
    # A level from 0 to 3 writes the compiler's diagnostics to logs/rank0.txt in the run's folder.
    debug=-1,
    # Kept for LiBai's configs, and has no effect: the OneFlow engine uses global tensors whenever
    # there are several processes.
    global_mode=dict(enabled=False),
    # Kept for LiBai's configs. Turning it on is an error.
    auto_parallel=dict(enabled=False),
)
