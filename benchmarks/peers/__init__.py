"""What users would run instead. Each is a program, which takes a Trial as JSON and writes its epochs to files."""
