"""DreamBooth with class (regularization) images, so that the model does not forget the class."""

from .dreambooth_config import dataloader, graph, model, optim, train

dataloader.train.dataset[0].update(
    class_prompt="",
    class_data_root="${train.output_dir}/class_images",
    num_class_images=200,
    prior_loss_weight=1.0,
)

model.train_text_encoder = True
optim.lr = 2e-6
train.train_iter = 2000
train.log_period = 10
