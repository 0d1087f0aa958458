"""An OpenAI-compatible server on one engine. Needs `pip install mxfour[serve]`."""
