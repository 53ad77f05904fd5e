"""The model and its loss, written once for both real torch and OneFlow's mock of torch."""
