"""Start-up checks that select the operators' backends and enable CUDA graphs."""
