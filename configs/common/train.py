from latentloom import LazyCall, WarmupCosineLR

train = dict(
    output_dir="./output",
    # Fixes the data order, every crop, timestep and noise, and an adapter's first weights.
    seed=1234,
    # Steps between progress lines. metrics.json gets every step.
    log_period=20,
    # global = micro x ranks x accumulation. Any two give the third; accumulation defaults to 1.
    # A micro batch of "auto" is the largest that fits in memory.
    train_micro_batch_size=32,
    global_batch_size=None,
    num_accumulation_steps=None,
    # Steps = max(train_iter, ceil(samples x train_epoch / global batch)).
    train_iter=10000,
    train_epoch=0,
    # The share of the steps that warm up.
    warmup_ratio=0,
    # Their number, in place of that share.
    warmup_iter=None,
    scheduler=LazyCall(WarmupCosineLR)(warmup_factor=0.001, alpha=0.01, warmup_method="linear"),
    # Multiply the learning rates by the global batch.
    scale_lr=False,
    # Weigh each timestep's loss by its signal-to-noise ratio, capped at this. 5 is usual.
    min_snr_gamma=None,
    # The deviation of a further noise that is constant over each latent channel.
    noise_offset=0.0,
    # Only GPU kernels that repeat their results bit for bit. They are slower.
    deterministic=False,
    # Mixed precision; trained weights stay in fp32. "auto" is bf16 where the engine and device
    # have it, else fp16 with a dynamic loss scale. A CPU without native bf16 stays in fp32.
    amp=dict(enabled=False, dtype="auto"),
    # Recompute resnet, transformer and text-encoder blocks in the backward pass: this share of
    # them, largest activations first. "auto" turns it on, by halves, if memory runs out.
    activation_checkpoint=dict(enabled=False, share=1.0),
    # Shard over the ranks: 1 the optimizer's state, 2 gradients too, 3 weights too.
    # "auto" turns it on if memory runs out.
    zero_optimization=dict(enabled=False, stage=1),
    # Encode each image and caption once, wherever that leaves the result unchanged.
    cache=dict(enabled=True, max_gb=100),
    # An average of the trained weights, for `export --ema`. Warm-up starts the decay low.
    ema=dict(enabled=False, decay=0.9999, warmup=True, on_cpu=False),
    # Save every `period` steps, or every n epochs, and keep the newest `max_to_keep`.
    checkpointer=dict(period=5000, max_to_keep=100, save_model_after_n_epoch=None),
    # A checkpoint folder whose weights a new run starts from.
    load_weight="",
    # The loss at fixed noise and timesteps, every `eval_period` steps: on `samples` draws, in at
    # most `eval_iter` batches, from the images at `data` or else from the training data.
    evaluation=dict(enabled=False, eval_period=5000, eval_iter=1e5, samples=64, data=None),
    # A grid every `period` steps: a row for each prompt, and a column for each of `num` seeds.
    samples=dict(prompts=[], period=250, num=4, seed=0, steps=30, guidance=7.5, negative_prompt=""),
    # Where else the metrics and samples go.
    writers=dict(tensorboard=False, wandb=False, wandb_project="latentloom", wandb_name=None),
    # OneFlow on CUDA only.
    rdma_enabled=True,
    nccl_fusion_threshold_mb=16,
    nccl_fusion_max_ops=24,
    # LiBai's configs set the rest. Tensor or pipeline sizes above 1 are refused, and the other
    # keys have no effect.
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
