"""Other trainers' command lines, as configs."""
