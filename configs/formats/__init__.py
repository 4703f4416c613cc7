"""Reading a config file as YAML, JSON, TOML or HOCON."""
