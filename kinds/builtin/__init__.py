"""Built-in tasks: tables, texts and sentences."""
