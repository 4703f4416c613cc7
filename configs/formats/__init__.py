"""Reading a config file as YAML, JSON or HOCON."""
