"""Each family's torch code. `PretrainedModel.model_class` names the class to import."""
