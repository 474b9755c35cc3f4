"""vattn on a Ray cluster: the Ray Serve application and the batch job."""
