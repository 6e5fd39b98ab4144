"""Views of data that has not been read yet, and the engine that reads it."""
