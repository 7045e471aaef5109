"""What runs on one tile of a P task, with its backward. Nothing here knows of other ranks."""
