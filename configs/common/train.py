from latentloom import LazyCall, WarmupCosineLR

train = dict(
    output_dir="./output",
    # Fixes the data order, every crop, timestep and noise, and the LoRA's first weights.
    seed=1234,
    # Updates between progress lines. metrics.json gets every update.
    log_period=20,
    # global = micro x ranks x accumulation. Any two give the third; accumulation defaults to 1.
    # A micro batch of "auto" is the largest that fits in memory.
    train_micro_batch_size=32,
    global_batch_size=None,
    num_accumulation_steps=None,
    # Updates = max(train_iter, ceil(samples x train_epoch / global batch)).
    train_iter=10000,
    train_epoch=0,
    # The share of the updates that warm up.
    warmup_ratio=0,
    scheduler=LazyCall(WarmupCosineLR)(warmup_factor=0.001, alpha=0.01, warmup_method="linear"),
    # Mixed precision; trained weights stay in fp32. "auto" is bf16 where the engine and device
    # have it, else fp16 with a dynamic loss scale. A CPU without native bf16 stays in fp32.
    amp=dict(enabled=False, dtype="auto"),
    # Recompute resnet, transformer and text-encoder blocks in the backward pass.
    activation_checkpoint=dict(enabled=False),
    # Shard over the ranks: 1 the optimiser's state, 2 gradients too, 3 weights too.
    zero_optimization=dict(enabled=False, stage=1),
    # Encode each picture and caption once, wherever that leaves the result unchanged.
    cache=dict(enabled=True, max_gb=100),
    # An average of the trained weights, for `export --ema`. Warm-up starts the decay low.
    ema=dict(enabled=False, decay=0.9999, warmup=True, on_cpu=False),
    # Save every `period` updates, or every n epochs, and keep the newest `max_to_keep`.
    checkpointer=dict(period=5000, max_to_keep=100, save_model_after_n_epoch=None),
    # A checkpoint folder whose weights a new run starts from.
    load_weight="",
    # OneFlow on CUDA only.
    rdma_enabled=True,
    nccl_fusion_threshold_mb=16,
    nccl_fusion_max_ops=24,
    # LiBai's configs set the rest. Evaluation and tensor or pipeline sizes above 1 are refused,
    # and the other keys have no effect.
    evaluation=dict(enabled=False, eval_period=5000, eval_iter=1e5),
    dist=dict(
        data_parallel_size=1,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        pipeline_stage_id=None,
        custom_pipeline_stage_id=None,
        pipeline_num_layers=None,
    ),
    input_placement_device="cuda",
    test_micro_batch_size=32,
)
