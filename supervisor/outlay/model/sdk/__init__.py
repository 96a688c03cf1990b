"""All that needs the anthropic SDK, which is loaded only once something does."""
