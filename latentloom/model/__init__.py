"""The model and its loss, written once against `import torch`, real or mocked."""
