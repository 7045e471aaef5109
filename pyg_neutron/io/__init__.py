"""Files: saved graphs, checkpoints, importers and tables of results."""
