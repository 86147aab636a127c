"""The backend's options and the sources that they are read from. Nothing here imports torch."""
