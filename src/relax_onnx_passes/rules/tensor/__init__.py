"""Making, reshaping, indexing and converting tensors."""
