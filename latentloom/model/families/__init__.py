"""The torch half of each family. `PretrainedModel.model_class` names the one to import."""
