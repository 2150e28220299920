"""Datasets, their splits and labels, the image cache, and the batches made from them."""
