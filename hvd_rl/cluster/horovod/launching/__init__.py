"""Files that are copied into Horovod's source, as `horovod.launching`. They use the standard libraries only."""
