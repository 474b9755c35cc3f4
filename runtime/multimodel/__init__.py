"""Several models in one server. docs/several-models.md describes the feature.

`loading.py` starts an engine for each model. `policy.py` decides which models are awake, and `switcher.py` carries that
out while calls wait. The servers see only the interface in `model_set.py`.
"""
