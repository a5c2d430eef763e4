"""The loops. One step reads top to bottom in `training.py` and `update.py`."""
