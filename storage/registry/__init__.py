"""A model's versions, and which one is the champion."""
