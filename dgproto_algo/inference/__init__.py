"""A trained model: loading it, predicting with it and looking inside it."""
