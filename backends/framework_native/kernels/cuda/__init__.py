"""The GPU kernels. Importing any of these modules imports Triton."""
