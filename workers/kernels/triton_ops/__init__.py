"""The Triton kernels, each with the function that launches it. Importing one of these modules loads Triton."""
