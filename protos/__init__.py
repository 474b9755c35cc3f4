"""The .proto files and their generated stubs. `python -m vattn.protos.generate` renews the stubs."""
