"""What the integrations with Hugging Face's Trainer and with Lightning share.

The framework runs as if in a single process. A *global batch* is `worker_count` consecutive batches
of its loader, and a step is as many global batches as it accumulates.
"""
