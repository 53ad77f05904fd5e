from latentloom import LazyCall, WarmupCosineLR

train = dict(
    output_dir="./output",
    # Determines the data order, the crops, timesteps and noise, and an adapter's initial weights.
    seed=1234,
    # The number of steps between progress lines. metrics.json records every step.
    log_period=20,
    # Global batch size = micro batch size x processes x accumulation steps. Set any two of these
    # keys, and the third is derived; accumulation defaults to 1. A micro batch size of "auto"
    # takes the largest that fits in memory.
    train_micro_batch_size=32,
    global_batch_size=None,
    num_accumulation_steps=None,
    # The run's length in steps and in epochs. The longer of the two applies, so set train_iter
    # to 0 to count in epochs.
    train_iter=10000,
    train_epoch=0,
    # The share of the steps during which the learning rate warms up.
    warmup_ratio=0,
    # The number of warm-up steps. If set, it replaces warmup_ratio.
    warmup_iter=None,
    scheduler=LazyCall(WarmupCosineLR)(warmup_factor=0.001, alpha=0.01, warmup_method="linear"),
    # Multiply the learning rates by the global batch size.
    scale_lr=False,
    # Min-SNR weighting: reduce the loss of timesteps whose signal-to-noise ratio is above this
    # value. 5 is the usual choice.
    min_snr_gamma=None,
    # Offset noise: the standard deviation of extra noise that is constant across each latent
    # channel. It is commonly used to help with very dark or very bright images.
    noise_offset=0.0,
    # Multi-resolution (pyramid) noise: add up to `iterations` layers of ever coarser noise, each
    # weaker than the last by the factor `discount`. 6 is the usual number.
    multires_noise=dict(iterations=0, discount=0.3),
    # Train only on timesteps from `min_timestep` up to, but not including, `max_timestep`.
    min_timestep=None,
    max_timestep=None,
    # The noise levels of a flow-matching model: "uniform" or "logit_normal", then shifted toward
    # noise by a number, or by "resolution". None is the usual choice for the model's family.
    flow=dict(distribution=None, shift=None, logit_mean=0.0, logit_std=1.0),
    # The loss of each element: "mse", "l1", "huber" or "smooth_l1". The last two are quadratic for
    # errors below a threshold that `huber_c` and `huber_schedule` set, and linear above it.
    # `function(prediction, target)` is your own loss, which replaces `kind`.
    loss=dict(kind="mse", huber_c=0.1, huber_schedule="snr", function=None),
    # Use only GPU kernels that give bit-identical results from run to run. They are slower.
    deterministic=False,
    # Mixed precision. The trained weights stay in fp32. "auto" chooses bf16 if the engine and the
    # device support it, and otherwise fp16 with dynamic loss scaling. A CPU without native bf16
    # stays in fp32.
    amp=dict(enabled=False, dtype="auto"),
    # Gradient checkpointing: save memory by recomputing activations in the backward pass. `share`
    # is the share of the resnet, transformer and text encoder blocks that are recomputed, starting
    # with those whose activations are largest. With enabled="auto", it turns on if memory runs
    # out: first for half of that share, and then for all of it.
    activation_checkpoint=dict(enabled=False, share=1.0),
    # Block offload: keep this share of the denoiser's frozen blocks in RAM, and copy each to the
    # GPU just before it runs. With enabled="auto", a run offloads as little as lets it fit.
    offload=dict(enabled=False, share=1.0),
    # Update each weight as soon as its gradient is known, so that the gradients are never all in
    # memory. It rules out gradient clipping, accumulation and fp16.
    fused_backward=False,
    # ZeRO shards the training state across processes. Stage 1 shards the optimizer state, 2 also
    # the gradients, and 3 also the weights. With enabled="auto", it turns on if memory runs out.
    zero_optimization=dict(enabled=False, stage=1),
    # Cache latents and text encoder outputs on disk, wherever that does not change the result.
    cache=dict(enabled=True, max_gb=100),
    # An exponential moving average of the trained weights, which `export --ema` exports. With
    # warm-up, the decay starts low and rises to `decay`.
    ema=dict(enabled=False, decay=0.9999, warmup=True, on_cpu=False),
    # Save a checkpoint every `period` steps, or every n epochs. Keep the newest `max_to_keep`.
    checkpointer=dict(period=5000, max_to_keep=100, save_model_after_n_epoch=None),
    # A checkpoint folder whose weights a new run starts from.
    load_weight="",
    # Every `eval_period` steps, compute a validation loss with fixed noise and timesteps. It is
    # averaged over `samples` samples, in at most `eval_iter` batches. The images come from `data`,
    # or from the training data if that is None.
    evaluation=dict(enabled=False, eval_period=5000, eval_iter=1e5, samples=64, data=None),
    # Generate a grid of sample images, with a row for each prompt and a column for each of `num`
    # seeds. Without prompts, `captions` of the training captions are used. A grid is due every
    # `period` steps and every n epochs, where n is raised until there are `at_most` grids.
    samples=dict(
        prompts=[],
        captions=0,
        period=250,
        every_n_epochs=None,
        at_most=None,
        num=4,
        seed=0,
        steps=30,  # None is 20, or fewer for a distilled model
        guidance=None,  # None is the model's own, such as 7.5
        negative_prompt="",
        size=None,  # a side or "WIDTHxHEIGHT"; None is the training size
        reference=None,  # an image to edit; None is the dataset's first reference, if it has any
        sampler=None,  # None is the model's own
    ),
    # Write the adapter to adapters/ in the run's folder, as a file that ComfyUI and A1111 load. The
    # files are due as samples are, and are never pruned. `name` defaults to the folder's.
    adapter_files=dict(
        enabled=False, period=None, every_n_epochs=1, at_most=20, name=None, dtype="fp16"
    ),
    # Score the weights during the run, and never prune the best checkpoint. The metric is "scores"
    # (DINO and CLIP, on each sample grid) or "validation_loss". Stop early after `patience`
    # scores in a row that are no better.
    keep_best=dict(
        enabled=False,
        metric="scores",
        patience=None,
        dino="facebook/dino-vits16",
        clip="openai/clip-vit-base-patch32",
    ),
    # Also send the metrics and sample images to TensorBoard or to Weights & Biases.
    writers=dict(tensorboard=False, wandb=False, wandb_project="latentloom", wandb_name=None),
    # These three apply only to OneFlow on several GPUs.
    rdma_enabled=True,
    nccl_fusion_threshold_mb=16,
    nccl_fusion_max_ops=24,
    # The remaining keys exist because LiBai's configs set them. A tensor or pipeline parallel size
    # above 1 is an error, and the others have no effect.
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
