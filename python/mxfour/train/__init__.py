"""Fine-tuning from a file of examples. The entry point is `mxfour.finetune`."""
