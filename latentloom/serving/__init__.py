"""An HTTP server for one model and its adapters, in the style of OpenAI's images API."""
