"""What a config is made of: typed settings, dotted keys, layers and YAML. `hvd_rl/loading.py` builds one."""
