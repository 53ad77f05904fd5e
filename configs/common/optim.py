from latentloom import AdamW, LazyCall, OptimizerParams

optim = LazyCall(AdamW)(
    params=LazyCall(OptimizerParams)(
        # Clip the gradient to this norm, taken over all trained parameters together.
        # None turns clipping off.
        clip_grad_max_norm=1.0,
        clip_grad_norm_type=2.0,
        # The weight decay of normalization layers and of biases. None uses `weight_decay`.
        weight_decay_norm=0.0,
        weight_decay_bias=0.0,
        # A separate learning rate for the text encoder. None uses `lr`.
        text_encoder_lr=None,
        # Likewise for SDXL's second text encoder. None uses `text_encoder_lr`.
        text_encoder_2_lr=None,
        # LoRA+: multiply the learning rate of each LoRA's up matrix by this.
        lora_plus_ratio=None,
    ),
    lr=1e-4,
    weight_decay=0.01,
    betas=(0.9, 0.999),
    eps=1e-8,
    do_bias_correction=True,
)
