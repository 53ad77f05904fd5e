"""The OneFlow engine: diffusers under mock-torch, with the whole update in one nn.Graph."""
