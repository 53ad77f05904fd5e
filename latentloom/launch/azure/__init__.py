"""Run a config as a distributed command job on Azure Machine Learning."""
