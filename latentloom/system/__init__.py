"""What every layer may use: files, the console, errors, devices and random streams."""
