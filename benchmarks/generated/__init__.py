"""The models that make_model.py writes."""
