"""The Ray Serve application: `serve run vattn.deploy.serve:build model=MODEL`. docs/ray-serve.md describes it."""

from vattn.deploy.serve.application import build

__all__ = ["build"]
