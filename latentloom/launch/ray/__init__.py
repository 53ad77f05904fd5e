"""Ray Train. Only a child process and Ray's own workers import Ray."""
