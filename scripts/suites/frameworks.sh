# shellcheck shell=bash
# Hugging Face's Trainer, Accelerate and Lightning: elastic training, the backend and the example,
# which downloads the tokenizer of distilbert/distilgpt2.
run_pytest -m 'not soak' tests/frameworks
