"""PyG's layers over the shared P task, and the function that swaps them in."""
