"""Other trainers' settings as configs. Nothing in an imported file is ever run as code."""
